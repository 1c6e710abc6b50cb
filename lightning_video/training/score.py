"""A regime's own validation, on any data, outside a run."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from lightning_video import config
from lightning_video.core.errors import UserError
from lightning_video.datasets.base import RegimeData
from lightning_video.engine.scores import Scores
from lightning_video.regimes import Regime
from lightning_video.training.launch import Launch
from lightning_video.training.messages import messages
from lightning_video.training.settings import RunSettings

_KEPT = ("scores", "clip_format", "_seed", "data", "_trainer")


@contextmanager
def _unchanged(regime: Regime) -> Iterator[None]:
    """Restore the regime's state afterwards, so that it generates, exports or trains as it would have."""
    kept = {name: getattr(regime, name, None) for name in _KEPT}
    device, built = regime.device, hasattr(regime, "networks")
    try:
        yield
    finally:
        regime._validating.close()  # an interrupted validation would leave the average in place of the weights
        vars(regime).update(kept)
        if not built and hasattr(regime, "networks"):
            del regime.networks
        regime.to(device)


def validated(regime: Regime, data: RegimeData, seed: int | None, trainer: dict[str, Any]) -> Scores:
    """Validate on the held-out part of `data`, and return the scores and preview clips, if there are any."""
    if not isinstance(regime, Regime):
        raise UserError(f"regime: a {type(regime).__name__} is no Regime; open a run with load")
    if hasattr(regime, "networks"):
        regime.result.check_built()
    saved = regime.restored.read_config() if regime.restored else {}
    trainer = {"precision": saved.get("trainer", {}).get("precision", "32-true"), **trainer}
    given = {"steps": 0, "seed": saved.get("seed", regime.seed) if seed is None else seed, "trainer": trainer}
    with messages(), ExitStack() as stack:
        launch = Launch(config.build(given, "", trust=True, kind=RunSettings))
        if launch.ranks > 1:
            raise UserError("score runs on one device; remove devices and num_nodes")
        stack.enter_context(_unchanged(regime))
        regime.scores, regime.seed, regime.data = Scores(), launch.settings.seed, None
        regime.check_once(data)
        if hasattr(regime, "networks"):
            regime.cpu()  # Lightning moves it back once the text encoder has left the device
        launch.arguments |= {"enable_checkpointing": False, "inference_mode": False}  # its weights may yet train
        launch.trainer([], []).validate(regime, datamodule=data, verbose=False)
        return regime.scores
