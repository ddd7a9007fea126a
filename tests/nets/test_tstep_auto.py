import gin
import numpy as np
import pytest
import torch
from gymnasium import spaces

from amago_like.nets.cnn import NatureishCNN
from amago_like.nets.extractors import (
    GridFeatures,
    PixelFeatures,
    TextFeatures,
    choose_extractor,
)
from amago_like.nets.layers.packing import Packing
from amago_like.nets.tstep_encoders import AutoTstepEncoder, FFTstepEncoder
from amago_like.settings import gin_state
from amago_like.spaces import Tokens
from amago_like.spaces.text import tokenize

RL2 = spaces.Box(-np.inf, np.inf, (3,))
SMALL = {"d_hidden": 32, "d_output": 16, "n_layers": 1}


def pixels(*shape):
    return spaces.Box(0, 255, shape, np.uint8)


MIXED = spaces.Dict(
    camera=pixels(3, 40, 30), grid=pixels(7, 7, 3), mission=Tokens(), side=spaces.Discrete(4)
)


@pytest.fixture(autouse=True)
def isolated():
    torch.manual_seed(0)
    with gin_state.only({}), gin.unlock_config():
        yield


def sample(space, rows=2, width=3):
    space.seed(0)
    return torch.as_tensor(np.array([[space.sample() for _ in range(width)] for _ in range(rows)]))


@pytest.mark.parametrize(
    ("space", "kind", "read_as"),
    [
        (pixels(84, 84, 3), PixelFeatures, (84, 84, 3)),
        (pixels(4, 84, 84), PixelFeatures, (84, 84, 4)),
        (pixels(210, 160, 3), PixelFeatures, (210, 160, 3)),
        (pixels(1, 30, 40), PixelFeatures, (30, 40, 1)),
        (pixels(30, 40), PixelFeatures, (30, 40, 1)),
        (pixels(2, 32, 32, 3), PixelFeatures, (32, 32, 6)),
        (spaces.Box(0, 1, (32, 32, 3)), PixelFeatures, (32, 32, 3)),
        (pixels(7, 7, 3), GridFeatures, (7, 7, 3)),
        (pixels(3, 22, 22), GridFeatures, (22, 22, 3)),
        (spaces.Box(0, 1, (10, 10, 16), bool), GridFeatures, (10, 10, 16)),
        (spaces.Box(-1, 1, (3, 3), np.int64), GridFeatures, (3, 3, 1)),
    ],
)
def test_images_and_grids_are_recognised(space, kind, read_as):
    extractor = choose_extractor(space, "relu")
    assert (type(extractor), extractor.frames.shape) == (kind, read_as)
    obs = sample(space)
    whole = extractor(obs)
    assert whole.shape == (2, 3, 128)
    torch.testing.assert_close(extractor(obs[1:, 2:]), whole[1:, 2:], atol=1e-4, rtol=1e-4)
    assert torch.equal(obs, sample(space))


def test_without_images_or_text_it_is_the_plain_encoder():
    obs_space = spaces.Dict(
        ram=pixels(128),
        goals=spaces.Box(-1, 10, (3, 2), np.int32),
        stack=spaces.Box(-1, 1, (4, 4)),
        side=spaces.Discrete(3),
    )
    gin.parse_config(["FFTstepEncoder.d_hidden = 24", "FFTstepEncoder.d_output = 8"])
    obs, rl2s = {key: sample(leaf) for key, leaf in obs_space.items()}, torch.randn(2, 3, 3)
    results = []
    for cls in (AutoTstepEncoder, FFTstepEncoder):
        torch.manual_seed(0)
        encoder = cls(obs_space=obs_space, rl2_space=RL2)
        results.append((encoder(obs, rl2s), encoder.state_dict()))
    torch.testing.assert_close(*results, atol=0, rtol=0)
    assert results[0][0].shape == (2, 3, 8)


def test_gin_reaches_the_encoder_and_its_extractors():
    gin.bind_parameter("FFTstepEncoder.specify_obs_keys", ["camera"])
    gin.bind_parameter("FFTstepEncoder.d_output", 5)
    gin.bind_parameter("amago.nets.tstep_encoders.AutoTstepEncoder.d_output", 6)
    gin.bind_parameter("PixelFeatures.cnn_type", NatureishCNN)
    obs_space = spaces.Dict(camera=pixels(36, 36, 3), grid=pixels(7, 7, 3))
    encoder = AutoTstepEncoder(obs_space=obs_space, rl2_space=RL2)
    assert [type(extractor.cnn) for extractor in encoder.extractors] == [NatureishCNN]
    assert encoder({"camera": sample(obs_space["camera"])}, torch.zeros(2, 3, 3)).shape == (2, 3, 6)


@pytest.mark.parametrize(("device", "bf16"), [("cpu", False), ("cpu", True), ("meta", False)])
def test_every_weight_trains_on_a_dict_of_everything(device, bf16):
    encoder = AutoTstepEncoder(MIXED, RL2, **SMALL).to(device)
    obs = {key: sample(leaf).to(device) for key, leaf in MIXED.items()}
    packing = Packing(np.array([1, 3]), 3, torch.device(device))
    with torch.autocast("cpu", enabled=bf16):
        tokens = encoder.forward_packed(obs, torch.zeros(2, 3, 3, device=device), packing, {})
    tokens.square().sum().backward()
    assert tokens.shape == (4, 16)
    assert all(parameter.grad is not None for parameter in encoder.parameters())


def test_word_order_counts_and_empty_text_is_harmless():
    texts = ("put red on blue", "put blue on red", "")
    features = TextFeatures(Tokens())(
        torch.from_numpy(np.stack([tokenize(t) for t in texts]))[None]
    )
    assert (features[0, 0] - features[0, 1]).abs().mean() > 0.1
    assert not features[0, 2].any()


def key_or_ball(labels):
    """MiniGrid's ids 5 and 6 in one cell, among random walls and floor."""
    grids = torch.randint(1, 3, (len(labels), 7, 7, 3))
    grids[:, 3, 5, 0] = 5 + labels
    return grids


def dot_left_or_right(labels):
    images = torch.full((len(labels), 32, 32, 3), 255)
    for image, label, row in zip(images, labels, torch.randint(4, (len(labels),)), strict=True):
        image[8 * row : 8 * row + 2, 30 * label : 30 * label + 2] = 0
    return images


def red_or_blue_screen(labels):
    return torch.eye(3)[2 * labels, None, None].expand(-1, 32, 32, 3) * 255


@pytest.mark.probe
@pytest.mark.parametrize(
    ("draw", "updates"),
    # Only the grid's cue is among noise: telling it from 146 random ids takes about 100 updates.
    [(key_or_ball, 250), (dot_left_or_right, 60), (red_or_blue_screen, 60)],
)
def test_small_cues_are_learned_in_a_few_updates(draw, updates, probe_seed):
    torch.manual_seed(probe_seed)
    obs_space = spaces.Dict(image=pixels(*draw(torch.zeros(1).long()).shape[1:]))
    encoder, head = AutoTstepEncoder(obs_space, RL2, **SMALL), torch.nn.Linear(16, 2)
    optimizer = torch.optim.Adam([*encoder.parameters(), *head.parameters()], lr=1e-3)
    faultless = []
    while len(faultless) < updates and sum(faultless[-5:]) < 5:
        labels = torch.randint(2, (32,))
        logits = head(encoder({"image": draw(labels).byte()[None]}, torch.zeros(1, 32, 3)))[0]
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(logits, labels).backward()
        optimizer.step()
        faultless.append(torch.equal(logits.argmax(-1), labels))
    assert all(faultless[-5:])
