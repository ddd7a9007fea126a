import pytest
import torch

from amago_like.errors import ConfigError
from amago_like.nets.cnn import CNN, DrQCNN, DrQv2Aug, GridworldCNN, IMPALAishCNN, NatureishCNN


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


class Passthrough(CNN):
    def conv_forward(self, imgs):
        return imgs


@pytest.mark.parametrize(
    ("cnn_type", "side", "maps"),
    [
        (NatureishCNN, 84, (64, 7, 7)),
        (NatureishCNN, 36, (64, 1, 1)),
        (DrQCNN, 21, (32, 4, 4)),
        (GridworldCNN, 7, (48, 4, 4)),
        (IMPALAishCNN, 20, (32, 3, 3)),
    ],
)
def test_shapes_and_both_channel_orders(cnn_type, side, maps):
    last, first = cnn_type((side, side, 3), False, "relu"), cnn_type((3, side, side), True, "relu")
    first.load_state_dict(last.state_dict())
    images = torch.randint(256, (2, 1, side, side, 3), dtype=torch.uint8)
    assert last(images, flatten=False).shape == (2, 1, *maps)
    assert last(last.blank_img).shape == (1, 1, maps[0] * maps[1] * maps[2])
    torch.testing.assert_close(first(images.movedim(-1, 2)), last(images), atol=1e-4, rtol=1e-4)


def test_bytes_are_scaled_and_floats_are_not():
    cnn = Passthrough((1, 1, 3), False, "relu")
    pixel = torch.tensor([0, 128, 192], dtype=torch.uint8).view(1, 1, 1, 1, 3)
    assert cnn(pixel).tolist() == [[[-1, 0, 0.5]]]
    assert cnn(pixel.float(), from_float=True).tolist() == [[[0, 128, 192]]]
    with pytest.raises(ConfigError, match="from_float"):
        cnn(pixel.float())


def test_only_the_centre_tap_starts_non_zero():
    weight = DrQCNN((15, 15, 3), False, "relu").convs[1].weight.detach().clone()
    centre = weight[:, :, 1, 1]
    torch.testing.assert_close(centre @ centre.T, torch.eye(32) * 2 / (1 + 0.01**2))
    centre.zero_()
    assert not weight.any()


def test_a_small_image_names_the_mend():
    with pytest.raises(ConfigError, match="at least 36x36.*GridworldCNN"):
        NatureishCNN((35, 84, 3), False, "relu")


@pytest.mark.parametrize("channels_first", [False, True])
def test_augmentation_is_a_crop_of_the_edge_padded_frame(channels_first):
    frame = torch.arange(60, dtype=torch.uint8).view(2, 5, 6)
    padded = torch.nn.functional.pad(frame.float(), (1, 1, 1, 1), "replicate").byte()
    crops = [padded[:, y : y + 5, x : x + 6].tolist() for y in range(3) for x in range(3)]
    frames = frame.expand(2, 50, 2, 5, 6)
    shifted = DrQv2Aug(1, channels_first)(frames if channels_first else frames.movedim(2, -1))
    shifted = shifted if channels_first else shifted.movedim(-1, 2)
    assert {crops.index(crop) for crop in shifted.flatten(0, 1).tolist()} == set(range(9))
