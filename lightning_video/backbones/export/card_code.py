"""The program on a model card, which samples the export in stock diffusers."""

import inspect
import json
from fractions import Fraction
from typing import Any

import diffusers
import jinja2

from lightning_video.backbones.anyflow.from_wan import ANYFLOW
from lightning_video.backbones.architecture import Stock, build_on_meta
from lightning_video.backbones.base import StockSampler, backbone_of
from lightning_video.backbones.codec import FrozenCodec
from lightning_video.backbones.export.card import code, public_name
from lightning_video.backbones.export.pipeline_files import further_components, is_ours, part_folder
from lightning_video.backbones.export.transformer import CONVERSION, NEW_LAYERS, transformer_class
from lightning_video.backbones.helios.architecture import HELIOS
from lightning_video.backbones.pictures import FirstFrame
from lightning_video.backbones.stored import Stored, root_of
from lightning_video.backbones.text import FrozenText
from lightning_video.backbones.wan.single_source import parsed
from lightning_video.core.batches import ClipFormat
from lightning_video.core.hub import HubId, is_hub_id
from lightning_video.core.run_dir import STARTER

WHOLE_PARAMETERS = 8e9  # the largest bf16 transformer that fits a 24 GB GPU beside its activations

_PROGRAM = """\
import json
from fractions import Fraction
{% if levels %}
from functools import partial
{% endif %}
from pathlib import Path

import av
import diffusers
{% if from_run or sources.single %}
import lightning_video
{% endif %}
import torch
{% if adapters %}
import transformers
{% endif %}
{% if base_class != own_class %}
from accelerate import init_empty_weights
{% endif %}
{% if sources.hub %}
from huggingface_hub import snapshot_download
{% endif %}
{% if base_class != own_class == helios %}
from safetensors.torch import load_file
{% endif %}

prompt = {% if prefix %}{{ prefix | literal }} + {% endif %}"your prompt"
folder = Path(".")  # this export
{% for name, value in sources.local.items() %}
{% if from_run and name == "base" %}
base = {{ value | literal }}
{% else %}
{{ name }} = Path({{ value | literal }}).resolve(strict=True)
{% endif %}
{% endfor %}
{% for name, value in sources.single.items() %}
{{ name }} = folder / "converted_{{ name }}"
if not {{ name }}.exists():
    lightning_video.convert({{ value | literal }}, {{ name }})
{% endfor %}
{% for name, arguments in sources.hub.items() %}
{{ name }} = snapshot_download(
{% for key, value in arguments.items() if value %}
    {{ key }}={{ value | literal }},
{% endfor %}
)
{% endfor %}
gpu = torch.cuda.is_available()
dtype = torch.bfloat16 if gpu else torch.float32

{% if not adapters %}
pipeline = diffusers.DiffusionPipeline.from_pretrained(str(folder), dtype={"vae": torch.float32, "default": dtype})
{% else %}
{% if from_run %}
if not (folder / "exported_base").exists():
    lightning_video.load(base).export(folder / "exported_base")
{% endif %}
{% for part in parts %}
{{ part }} = diffusers.{{ base_class }}.from_pretrained({{ at[part] }}, dtype=dtype)
{% endfor %}
{% if base_class != own_class %}
weights = transformer.state_dict()
{% if own_class == helios %}
weights["norm_out.scale_shift_table"] = weights.pop("scale_shift_table")
weights |= {name: value.to(dtype) for name, value in load_file(folder / "{{ new_layers }}").items()}
{% elif own_class == anyflow %}
weights |= {name.replace(".time_", ".delta_"): weights[name].clone() for name in weights if ".time_embedder." in name}
{% else %}
weights["scale_shift_table"] = weights.pop("norm_out.scale_shift_table")
{% endif %}
config = json.loads((folder / "{{ conversion }}/config.json").read_bytes())
with init_empty_weights(include_buffers=False):
    transformer = diffusers.{{ own_class }}.from_config(config)
transformer.load_state_dict({name: weights[name] for name in transformer.state_dict()}, assign=True)
del weights
{% endif %}
pipeline = diffusers.{{ pipeline }}(
    tokenizer=transformers.AutoTokenizer.from_pretrained({{ at.tokenizer }}),
    text_encoder=transformers.{{ text_class }}.from_pretrained({{ at.text_encoder }}, dtype=dtype),
    vae=diffusers.{{ vae_class }}.from_pretrained({{ at.vae }}, dtype=torch.float32),
    scheduler=diffusers.{{ scheduler }}.from_pretrained(folder / "scheduler"),
{% for part in parts %}
    {{ part }}={{ part }}.eval(),
{% endfor %}
{% for name, kind in further.items() %}
    {{ name }}={{ kind }}.from_pretrained({{ at[name] }}, dtype=dtype),
{% endfor %}
{% if "image_encoder" in at %}
    image_encoder=transformers.CLIPVisionModel.from_pretrained({{ at.image_encoder }}),
    image_processor=transformers.CLIPImageProcessor.from_pretrained({{ at.image_processor }}),
{% endif %}
{% for name, value in flags.items() if value is not none %}
    {{ name }}={{ value | literal }},
{% endfor %}
)
{% for part, file in adapters.items() %}
pipeline.load_lora_weights(str(folder), weight_name="{{ file }}"{{ into(part) }})
{% endfor %}
{% for part, files in below.items() %}
strengths = {}
{% for file, strength in files %}
strengths[name := "{{ part }}_{{ loop.index }}"] = {{ strength }}
pipeline.load_lora_weights(str(folder), name, weight_name={{ file | literal }}{{ into(part) }})
{% endfor %}
{{ part }}.set_adapters(list({{ part }}.peft_config), [strengths.get(name, 1.0) for name in {{ part }}.peft_config])
{% endfor %}
{% endif %}
{% if levels %}
levels = {{ levels | literal }}
pipeline.scheduler.set_timesteps = partial(pipeline.scheduler.set_timesteps, **levels)
{% endif %}
{% if setup %}
{{ setup }}
{% endif %}
{% if tiling %}
pipeline.vae.enable_tiling{{ tiling }}
{% endif %}
if gpu:
{% if large %}
    pipeline.enable_sequential_cpu_offload()  # one layer is on the GPU at a time
{% else %}
    pipeline.enable_model_cpu_offload()  # one network is on the GPU at a time
{% endif %}

torch.manual_seed(0)
settings = json.loads((folder / "sampling.json").read_bytes())
{% for name, file in pictures.items() %}
settings["{{ name }}"] = diffusers.utils.load_image("{{ file }}")
{% endfor %}
frames = pipeline(prompt=prompt, **settings{{ generator }}).frames[0]

with av.open("video.mp4", "w") as video:
    stream = video.add_stream("libx264", Fraction("{{ fps }}"), width=frames.shape[2], height=frames.shape[1])
    for frame in frames:
        video.mux(stream.encode(av.VideoFrame.from_ndarray((255 * frame).round().astype("uint8"))))
    video.mux(stream.encode())
"""


def _literal(value: Any) -> str:
    """Format a value as a one-line Python literal that cannot close the card's code block."""
    return (json.dumps(value, ensure_ascii=False) if isinstance(value, str | list) else repr(value)).replace(
        "`", r"\x60"
    )


_environment = jinja2.Environment(trim_blocks=True, keep_trailing_newline=True, undefined=jinja2.StrictUndefined)
_environment.filters["literal"] = _literal
_environment.globals["into"] = lambda part: "" if part == "transformer" else f", load_into_{part}=True"


class _Sources:
    """The variables that hold the folders of the base's components."""

    def __init__(self) -> None:
        self.names: dict[tuple[str, str], str] = {}  # by repository and revision, or by local source
        self.hub: dict[str, dict[str, Any]] = {}  # the arguments of `snapshot_download`
        self.local: dict[str, str] = {}
        self.single: dict[str, str] = {}  # single files and Wan's original folders, which are converted first

    def on_disk(self, name: str, source: str) -> str:
        name = self.names.setdefault((source, ""), name)
        self.local[name] = source if source.startswith(STARTER) else f"./{public_name(source)}"
        return name

    def folder(self, name: str, source: str, part: str) -> str:
        """Return a Python expression for the folder of a component."""
        alone = part in ("transformer", "vae") and part_folder(source, part) == root_of(source, ["config.json"])
        inside = [] if alone else [part]
        if is_hub_id(source):
            repository, subfolder, revision = HubId.of(source)
            name = self.names.setdefault((repository, revision or ""), name)
            inside = [root_of(source, ["config.json"]).name, *inside] if subfolder else inside  # in the Hub's own case
            download: dict[str, Any] = {"repo_id": repository, "revision": revision, "allow_patterns": []}
            files = ["/".join([*inside, "*"])] if inside else ["config.json", "diffusion_pytorch_model*"]
            self.hub.setdefault(name, download)["allow_patterns"] += files
        elif parsed(source):
            name = self.names.setdefault((source, ""), name)
            self.single[name] = str(public_name(source))
        else:
            name = self.on_disk(name, source)
        return f"Path({', '.join([name, *map(_literal, inside)])})"


def _components(
    base: str, parts: list[str], encoders: dict[str, tuple[str, list[str]]]
) -> tuple[dict[str, str], _Sources]:
    """Return each component's folder, as an expression, and the variables that those expressions use."""
    sources = _Sources()
    if is_ours(base):
        sources.on_disk("base", base)
        at = {part: f'folder / "exported_base/{part}"' for part in parts}
    else:
        at = {part: sources.folder("base", base, part) for part in parts}
    for name, (source, own) in encoders.items():
        at |= {part: f'folder / "{part}"' if is_ours(source) else sources.folder(name, source, part) for part in own}
    return at, sources


def _class_path(library: str, name: str) -> str:
    """Return the class path of a `model_index.json` entry, whose library may be a diffusers pipeline module."""
    if library == "transformers":
        return f"{library}.{name}"
    return f"diffusers.{name}" if hasattr(diffusers, name) else f"diffusers.pipelines.{library}.{name}"


def _base_loras(product: Stored) -> dict[str, list[tuple[str, float]]]:
    """List the files and strengths of the base LoRAs, for each transformer that has any."""
    experts, found = backbone_of(product.config).experts, dict[str, list[tuple[str, float]]]()
    for prefix, part in ({f"{name}.": each.folder for name, each in experts.items()} or {"": "transformer"}).items():
        for patch in (patch for patch in product.patches if not patch.continued):
            reads: list[Any] = list(patch.inside(prefix).stored().values())
            for read in reads[:1]:
                found.setdefault(part, []).append((read.file.path.name, patch.file.strength))
    return found


def code_notes(
    adapters: dict[str, str],
    own_class: str,
    stock: StockSampler,
    product: Stored,
    codec: FrozenCodec,
    text: FrozenText,
    pictures: FirstFrame | None,
    clip: ClipFormat,
) -> list[str]:
    """Return the card's requirements and sampling program. `adapters` names each transformer's LoRA file, if any."""
    base = product.adapted.base if product.adapted and adapters else None
    parts = [expert.folder for expert in backbone_of(product.config).experts.values()] or ["transformer"]
    encoders = {"codec": (codec.source, ["vae"]), "text": (text.source, ["tokenizer", "text_encoder"])}
    if pictures and pictures.image_encoder:
        encoders["clip"] = pictures.image_encoder.source, ["image_encoder", "image_processor"]
    further, takes = {}, inspect.signature(stock.pipeline).parameters
    for name, (source, entry) in further_components(stock, codec, text).items():
        if takes[name].default is not None:
            further[name], encoders[name] = _class_path(*entry), (source, [name])
    needed = {"image": "first.png"} if pictures and pictures.required else {}
    needed |= {"last_image": "last.png"} if pictures and pictures.last == "required" else {}
    at, sources = ({}, _Sources()) if base is None else _components(base, parts, encoders)
    parameters = build_on_meta(Stock(product.config, "transformer")).parameters()
    program = _environment.from_string(_PROGRAM).render(
        prefix=text.prefix,
        sources=sources,
        at=at,
        from_run=(from_run := base is not None and is_ours(base)),
        base_class=own_class if base is None else transformer_class(base),
        own_class=own_class,
        text_class=text.kind.network_class.__name__,
        vae_class=codec.config["_class_name"],
        further=further,
        setup=stock.setup,
        helios=HELIOS,
        anyflow=ANYFLOW,
        conversion=CONVERSION,
        new_layers=NEW_LAYERS,
        parts=parts,
        adapters=adapters,
        below=(below := _base_loras(product) if adapters else {}),
        pictures=needed,
        pipeline=stock.pipeline.__name__,
        scheduler=type(stock.scheduler).__name__,
        flags=stock.flags,
        levels=stock.levels,
        # Without a generator, the pyramid's noise ignores the seed.
        generator=", generator=torch.default_generator" * ("is_distilled" in stock.flags),
        large=sum(each.numel() for each in parameters) > WHOLE_PARAMETERS,
        tiling=codec.tiling(clip.height, clip.width),
        fps=Fraction(clip.fps).limit_denominator(1001),
    )
    packages = (
        "lightning_video, which exports the base,"
        if from_run
        else "lightning_video, which converts the base's files to diffusers' layout,"
        if sources.single
        else '`pip install "diffusers>=0.43" transformers accelerate peft ftfy av`,'
    )
    needs = [f"This program needs {packages} and runs in this folder."]
    for name, path in sources.local.items():
        if not path.startswith(STARTER):
            needs.append(f"Set `{name}` to the path of {code(path[2:])}, or link that here under its name.")
    for source in sources.single.values():
        needs.append(f"Put the whole path in {code(source)}, or link what it names here.")
    if names := dict.fromkeys(code(name) for files in below.values() for name, _ in files):
        needs.append(f"This LoRA was trained on top of {' and '.join(names)}, and does not include that. Link it here.")
    if stock.levels is not None:
        needs.append("No scheduler's config holds this model's noise levels, so the program sets them.")
    if needed:
        needs.append(f"It reads the video's {' and '.join(map(code, needed.values()))} from there too.")
    elif pictures:
        needs.append("To start from a picture, give the same components to the model's image-to-video pipeline.")
    if adapters:
        needs.append("Alpha is folded into the LoRA, so strength 1 is the trained strength.")
    return [" ".join(needs), f"```python\n{program}```", *stock.notes]
