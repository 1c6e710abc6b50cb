"""Rebuild the shipped starters: `python -m lightning_video.cli.starters text`, or `... <name> <run directory>`."""

import shutil
import sys
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast, UMT5Config, UMT5EncoderModel

from lightning_video.core.checkpoint_file import RECORD, whole
from lightning_video.core.demo import CAPTIONS
from lightning_video.core.files import remove
from lightning_video.core.run_dir import STARTERS, RunDir

# Frequent caption words get a token each, so that more of a real caption fits. Any other text falls back to bytes.
_WORDS = (
    "A An The an the of in on at to and with is are as from by over under through across into his her its man woman "
    "person people child dog cat car street city water sky sun light camera shot view white black yellow old young "
    "walks walking runs running slowly fast"
)


def write_text_starter(folder: Path) -> None:
    """Write a small random UMT5 and its tokenizer. Random weights suffice to tell tokens apart."""
    words = dict.fromkeys([*" ".join(CAPTIONS).split(), *_WORDS.split()])
    pieces = [(token, 0.0) for token in ("<pad>", "</s>", "<unk>")]
    pieces += (
        [(f"<0x{byte:02X}>", -20.0) for byte in range(256)] + [("▁", -5.0)] + [(f"▁{word}", -1.0) for word in words]
    )
    tokenizer = Tokenizer(models.Unigram(pieces, unk_id=2, byte_fallback=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    tokenizer.post_processor = processors.TemplateProcessing(single="$A </s>", special_tokens=[("</s>", 1)])
    tokenizer.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Metaspace()])
    special = {"pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"}
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special).save_pretrained(folder / "tokenizer")
    torch.manual_seed(0)
    config = UMT5Config(vocab_size=len(pieces), d_model=32, d_kv=16, d_ff=64, num_layers=1, num_heads=2)
    UMT5EncoderModel(config).save_pretrained(folder / "text_encoder")


def write_run_starter(folder: Path, run: RunDir) -> None:
    """Write a run directory cut down to its config, its scores and its main network in half precision."""
    checkpoint, starter = run.checkpoint(), RunDir(folder)
    record = checkpoint[RECORD]
    keys = [key for part in (record, record.get("heads", {})) for key in part.get("tensors", {}).values()]
    state = {key: whole(checkpoint["state_dict"][key]).half() for key in keys}
    record["scores"]["clips"] = {}
    record.pop("run", None)  # config.yaml has it
    starter.checkpoint_dir.mkdir(parents=True)
    step = checkpoint["global_step"]
    torch.save({"global_step": step, "state_dict": state, RECORD: record}, starter.checkpoint_file(step))
    shutil.copyfile(run.config_file, starter.config_file)
    shutil.copyfile(run.summary_file, starter.summary_file)


def main(name: str, source: str | None = None) -> None:
    run = None if source is None else RunDir.open(source)
    remove(folder := STARTERS / name)
    write_text_starter(folder) if run is None else write_run_starter(folder, run)
    print(f"Starter: {folder}")


if __name__ == "__main__":
    main(*sys.argv[1:])
