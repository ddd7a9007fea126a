"""The first release did not look for masks, and its runs go on without them."""

from gymnasium import spaces

from amago_like.engine.checkpoints.saved_settings import settings_by_source
from amago_like.engine.distributed.ranks import Ranks
from amago_like.engine.run.folder import RunFolder
from amago_like.envs import AMAGOEnv
from amago_like.errors import ConfigError
from amago_like.files import read_json
from amago_like.settings import gin_state
from amago_like.settings.config_files import bind
from amago_like.spaces import ObservationCodec, action_codec
from amago_like.spaces.description import build_space

__all__: list[str] = []

_KEY, _SOURCE = "AMAGOEnv.find_masks", "implied by the run's start"


def _is_unmasked(folder: RunFolder) -> bool:
    if not folder.blueprint.is_file():
        return False
    record = read_json(folder.blueprint)
    observes, acts = (build_space(record[f"{kind}_space"]) for kind in ("observation", "action"))
    return not action_codec(acts).is_masked_in(ObservationCodec(observes).space)


def _began_in_the_release(folder: RunFolder) -> bool:
    record = settings_by_source(folder)
    return (not record or _KEY in record.get(_SOURCE, ())) and _is_unmasked(folder)


def see_masks_as_stored(folder: RunFolder, ranks: Ranks) -> None:
    """Before a run's envs are built. It first undoes what it did for an earlier run."""
    if gin_state.source_of(_KEY) == _SOURCE:
        bindings, sources = gin_state.current_bindings(), gin_state.current_sources()
        for table in (bindings, sources):
            del table["", gin_state.gin_name(AMAGOEnv)]["find_masks"]
        gin_state.install(bindings, sources)
    if ranks.on_main(lambda: _began_in_the_release(folder)) and not gin_state.source_of(_KEY):
        with gin_state.attributed_to(_SOURCE):
            bind(_KEY, False)


def refuse_new_masks(folder: RunFolder, observes: spaces.Dict, acts: spaces.Space) -> None:
    """A mask is one more observation, which a stored run's weights and data have no place for."""
    if action_codec(acts).is_masked_in(observes) and _is_unmasked(folder):
        raise ConfigError(
            "This run began without the env's action masks. To go on without them, set "
            f"{_KEY} = False, and no mask_key."
        )
