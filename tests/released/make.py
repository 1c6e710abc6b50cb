"""Writes tiny runs with the installed release, and what it makes of them: `python make.py NEW_FOLDER`.

Run it with a release's own code. test_stored.py holds every later one to those results.
"""

import shutil
import subprocess
import sys
from pathlib import Path

import diffusers
import torch
from safetensors.torch import save_file

import lightning_video as lv
from lightning_video.core.run_dir import STARTERS

ROOT = "<root>"  # stands for the folder in each config.yaml
CLIPS = Path(__file__).parents[1] / "footage" / "captions"
_SMALL = "steps=2 weights={root}/wan data=folder data.path={root}/clips data.cache={root}/cache data.size=[32,32]"
_SMALL += " data.validation=0.3 data.batch_size=1 regime.window.chunk=2 text.length=8 trainer.accelerator=cpu"
_QUICK = "regime.sampler.steps=2 regime.transformer.optim.warmup=0 regime.transformer.optim.lr=0.01"
RUNS = {
    "wan_lora": f"+experiment=wan lora.rank=2 text.negative=blurred regime.caption_dropout=0.5 {_QUICK}",
    "history_lora": f"+experiment=history +lora.rank=2 regime.window.long=4 {_QUICK}",
    "dmd": "+experiment=dmd teacher={root}/wan +lora.rank=2 regime.window.long=4 regime.gan=null regime.ratio=1 "
    "regime/sampler=step_list regime.teacher_sampler.steps=1 regime.student.optim.lr=0.01 keep_best=null",
    "fsdp": f"+experiment=history strategy=fsdp trainer.devices=2 regime.window.long=4 {_QUICK}",
}


def results(run):
    """A video from the run, and its weights after two more steps on one device."""
    frames = lv.load(run).cpu().generate("a red ball", frames=5).frames
    lv.fit(resume=run, steps=4, devices=1, strategy="single", enable_progress_bar=False)
    weights = lv.load(run).result.stored().tensors
    return {"frames": frames, "weights": torch.cat([weights[name]().flatten() for name in sorted(weights)])}


def command(name, line):
    subprocess.run([sys.executable, "-m", f"lightning_video.{name}", *line.split()], check=True, timeout=600)


def write_wan(folder):
    torch.manual_seed(0)
    size = {"num_layers": 1, "num_attention_heads": 1, "attention_head_dim": 12, "ffn_dim": 8, "freq_dim": 4}
    transformer = diffusers.WanTransformer3DModel(**size, in_channels=2, out_channels=2, text_dim=32)
    vae = diffusers.AutoencoderKLWan(
        base_dim=2, z_dim=2, dim_mult=[1, 1, 1, 1], num_res_blocks=1, latents_mean=[0.1, 0.2], latents_std=[0.5, 0.7]
    )
    scheduler = diffusers.UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True)
    diffusers.WanPipeline(None, None, vae, scheduler, transformer).save_pretrained(folder)


def complete(root):
    """Add what the repository holds already."""
    shutil.copytree(STARTERS / "text", root / "wan", dirs_exist_ok=True)
    shutil.copytree(CLIPS, root / "clips", ignore=shutil.ignore_patterns("empty.*", "missing.*"))


def main(root):
    write_wan(root / "wan")
    complete(root)
    for name, line in RUNS.items():
        command("run", f"{line} {_SMALL} output_dir={{root}}/{name}".format(root=root))
        expected = results(shutil.copytree(root / name, root / "copy"))
        save_file(expected, root / f"{name}.safetensors")
        shutil.rmtree(root / "copy")
    command("export", f"run={root}/wan_lora output_dir={root}/export")
    for config in root.glob("*/config.yaml"):
        config.write_text(config.read_text().replace(str(root), ROOT))
        for name in ("run.log", "report.html", "speed.csv", ".lock"):
            config.with_name(name).unlink(missing_ok=True)
    surveys = [path for path in (root / "cache" / "v1").iterdir() if path.name not in ("latents", "text")]
    for folder in (root / "clips", *root.glob("*/tokenizer"), *root.glob("*/text_encoder"), *surveys):
        shutil.rmtree(folder)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
