import numpy as np
import pytest
import torch
from gymnasium import spaces

from amago_like.errors import ConfigError
from amago_like.nets.cnn import GridworldCNN
from amago_like.nets.layers.packing import Packing
from amago_like.nets.tstep_encoders import CNNTstepEncoder
from amago_like.registry import get_tstep_encoder_cls

RL2 = spaces.Box(-np.inf, np.inf, (3,))


class UsersEncoder(CNNTstepEncoder):
    pass


def build(shape=(12, 12, 3), cls=CNNTstepEncoder, space=None, **settings):
    torch.manual_seed(0)
    obs_space = spaces.Dict(observation=space or spaces.Box(0, 255, shape, np.uint8))
    return cls(obs_space, RL2, cnn_type=GridworldCNN, img_features=8, d_output=8, **settings)


def inputs(rows, width, shape=(12, 12, 3)):
    images = torch.randint(256, (rows, width, *shape), dtype=torch.uint8)
    return {"observation": images}, torch.randn(rows, width, 3)


@pytest.mark.parametrize("shape", [(12, 12, 3), (12, 9)])
def test_a_frame_has_one_embedding_in_acting_and_replay(shape):
    encoder = build(shape, cls=get_tstep_encoder_cls("cnn"))
    obs, rl2s = inputs(2, 3, shape)
    packing = Packing(np.array([2, 3]), 3, rl2s.device)
    replayed = packing.unpack(encoder.train().forward_packed(obs, rl2s, packing))
    acted = encoder.eval()({"observation": obs["observation"][1:, 2:]}, rl2s[1:, 2:])
    torch.testing.assert_close(acted, replayed[1:, 2:])


@pytest.mark.parametrize("cls", [CNNTstepEncoder, UsersEncoder])
@pytest.mark.parametrize(("rows", "share", "clean"), [(5, 0.75, 2), (10, 0.7, 3), (1, 0.75, 0)])
def test_augmentation_spares_the_first_rows_of_the_batch(cls, rows, share, clean):
    encoder = build(cls=cls, drqv2_aug=True, aug_pct_of_batch=share)
    obs, rl2s = inputs(rows, 6)
    packing = Packing(np.array([3, 6, 4, 6, 5] * 2)[:rows], 6, rl2s.device)
    plain = packing.unpack(encoder.eval().forward_packed(obs, rl2s, packing))
    shifted = packing.unpack(encoder.train().forward_packed(obs, rl2s, packing))
    changed = ((plain - shifted).abs() > 1e-4).any(-1).any(-1)
    assert changed.tolist() == [False] * clean + [True] * (rows - clean)


def test_float_pixels_are_scaled_by_their_space_and_left_unchanged():
    obs, rl2s = inputs(1, 2)
    floats = {"observation": obs["observation"] / 256}
    embedding = build(space=spaces.Box(0, 1, (12, 12, 3)))(floats, rl2s)
    torch.testing.assert_close(embedding, build()(obs, rl2s))
    assert torch.equal(floats["observation"], obs["observation"] / 256)


def test_hiding_rl2s_leaves_the_batch_alone():
    encoder = build(hide_rl2s=True)
    obs, rl2s = inputs(1, 2)
    torch.testing.assert_close(encoder(obs, rl2s), encoder(obs, rl2s + 1))
    assert rl2s.all()


def test_training_never_reads_the_device():
    encoder = build(drqv2_aug=True).to("meta")
    obs, rl2s = inputs(2, 3)
    packing = Packing(np.array([2, 3]), 3, torch.device("meta"))
    obs = {"observation": obs["observation"].to("meta")}
    encoder.forward_packed(obs, rl2s.to("meta"), packing, {}).sum().backward()
    assert all(parameter.grad is not None for parameter in encoder.parameters())


def test_wrong_observations_are_refused():
    with pytest.raises(ConfigError, match="needs an image"):
        build(space=spaces.Box(0, 1, (4,)))
    with pytest.raises(ConfigError, match="no key 'image'"):
        build(obs_key="image")
    with pytest.raises(ConfigError, match="Check channels_first"):
        build((3, 12, 12))
