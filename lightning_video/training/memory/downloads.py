"""How much a run would fetch from the Hub."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from lightning_video.backbones.architecture import Stock, build_on_meta
from lightning_video.backbones.base import backbone_of, kind_of
from lightning_video.backbones.codec import Codec
from lightning_video.backbones.image_encoder import FrozenImageEncoder
from lightning_video.backbones.provenance import regime_of
from lightning_video.backbones.stored import files_of, read_config, record_of
from lightning_video.backbones.text import TextEncoder
from lightning_video.backbones.text_kinds import text_kind_of
from lightning_video.core.hub import HubId, UnreachableError, is_hub_id
from lightning_video.core.run_dir import RunDir
from lightning_video.methods.latent import LatentRegime
from lightning_video.regimes import Regime


class Download(NamedTuple):
    size: int  # bytes
    estimated: bool  # from the number of parameters, where the Hub cannot be asked


def _parts(regime: Regime) -> Iterator[tuple[str, str]]:
    """Yield each (source, component) that the regime loads. A LoRA run is resolved to its base."""
    for source in (role.weights for role in regime.roles.values() if role.weights):
        while (record := record_of(source)) is not None and record["lora_scale"] is not None:
            source = RunDir.open(source).pinned(regime_of(source)[record["product"]]["weights"])
        experts = kind_of(read_config(source, regime.part)).experts.values()
        yield from [(source, expert.folder) for expert in experts] or [(source, regime.part)]
    for value in regime.arguments.values():
        if isinstance(value, Codec | TextEncoder):
            yield value.weights, "vae" if isinstance(value, Codec) else "text_encoder"
    if isinstance(regime, LatentRegime) and (pictures := regime.pictures) and pictures.image_encoder:
        yield pictures.image_encoder.source, "image_encoder"


def _in_float32(source: str, part: str) -> int:
    if part == "image_encoder":
        return 4 * FrozenImageEncoder(source).parameter_count()
    if part.startswith("transformer"):
        config, part = backbone_of(read_config(source, "transformer")).one_expert().config, "transformer"
    else:
        config = read_config(source, part)
    kind = "still_vae" if config.get("_class_name") == "AutoencoderKL" else part
    network: Any = text_kind_of(source).on_meta() if part == "text_encoder" else build_on_meta(Stock(config, kind))
    return int(4 * sum(parameter.numel() for parameter in network.parameters()))


def download_of(regime: Regime) -> Download | None:
    """Return the size of the Hub files that are not cached yet, or None if no weights come from the Hub."""
    if not (parts := {(source, part) for source, part in _parts(regime) if is_hub_id(source)}):
        return None
    files: dict[str, int] = {}
    try:
        for source, part in parts:
            is_text = part == "text_encoder"
            folders = text_kind_of(source).parts if is_text else [part]
            patterns = [pattern for folder in folders for pattern in files_of(source, folder)]
            files |= HubId.of(source).missing([*patterns, *["tokenizer/*"] * is_text])
    except UnreachableError:
        return Download(sum(_in_float32(*each) for each in parts), estimated=True)
    return Download(sum(files.values()), estimated=False)
