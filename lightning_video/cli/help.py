"""`--help`, from the config files alone, so that it needs no heavy import."""

import re
from pathlib import Path

_RUN_USAGE = """\
  data=folder data.path=<clips>     train on your own footage
  weights=<run, folder or Hub id>   start from other weights; +lora.rank=8 trains an adapter
  strategy=ddp|fsdp|deepspeed       with trainer.devices=<n>
  logger=wandb                      or tensorboard, or [wandb,tensorboard]
  -m seed=0,1                       a sweep
  --cfg job                         print an experiment's whole config
  --config-dir <dir>                add your own <dir>/experiment/<name>.yaml"""


def summary_of(file: Path) -> str:
    """The first sentence of the comment that a config file begins with."""
    lines = file.read_text(encoding="utf-8-sig", errors="replace").splitlines()
    first = next((line for line in lines if line.strip() and "@package" not in line), "")
    return re.split(r"(?<=\.) (?=[A-Z])", first.removeprefix("#").strip())[0] if first.startswith("#") else ""


def settings_text(file: Path) -> str:
    """The file's own keys, with their comments."""
    text = re.sub(r"(?m)^(defaults|hydra):\n(  .*\n)*", "", file.read_text(encoding="utf-8"))
    return re.sub(r"(?m)^(regime|data|logger): null\n", "", text).strip()


def help_text(conf: Path, config_name: str, about: str, arguments: list[str]) -> str | None:
    """Return the help text, or None if `arguments` do not ask for it."""
    if not {"-h", "--help"} & set(arguments):
        return None
    parts = [about.strip().replace("`", "")]
    if config_name == "config":
        user_dirs = re.findall(r"(?:^|\0)(?:--config-dir|-cd)[\0=]([^\0]+)", "\0".join(arguments))
        files = {file.stem: file for root in (*map(Path, user_dirs), conf) for file in root.glob("experiment/*.yaml")}
        width = max(map(len, files))
        listed = [f"  {name:{width}}  {summary_of(files[name])}".rstrip() for name in sorted(files)]
        parts += ["\n".join(["Experiments, as +experiment=<name>:", *listed]), f"Often used:\n{_RUN_USAGE}"]
    settings = settings_text(conf / f"{config_name}.yaml")
    return "\n\n".join([*parts, "Settings, as <key>=<value>:\n" + re.sub(r"(?m)^(?=.)", "  ", settings)])
