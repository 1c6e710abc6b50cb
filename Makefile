PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
EXTRAS := .venv/.extras
PIP := $(BIN)/pip install --quiet --constraint constraints.txt
RUN := $(BIN)/python -m lightning_video.run
STARTER := $(BIN)/python -m lightning_video.cli.starters

.PHONY: demo test gpu lint learn bench reference starters

demo: $(READY)
	$(RUN) +experiment=dmd

# Where Python writes no bytecode, every rank would compile the package again.
# In the order of the folders, the long files come first and the short ones even out the workers.
test: $(EXTRAS)
	$(BIN)/python -m compileall -q lightning_video
	$(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder

gpu: $(EXTRAS)
	$(BIN)/pytest -m 'gpu and not slow' -n 4
	$(BIN)/python benchmarks/gpu.py

lint: $(EXTRAS)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Once installed, bitsandbytes is imported by every run and asks the Hub for a kernel, so only this target adds it.
learn: $(EXTRAS)
	$(PIP) --editable '.[bitsandbytes,notebooks]'
	$(BIN)/pytest -m slow -s

bench: $(EXTRAS)
	set -e; for script in benchmarks/[a-z]*.py; do echo "$$script"; $(BIN)/python "$$script"; done

reference: $(READY)
	$(BIN)/python -m lightning_video.cli.reference docs/reference

# Each starter is trained on those before it.
starters: $(READY)
	rm -rf runs/starters
	$(STARTER) text
	$(RUN) +experiment=autoencoder output_dir=runs/starters/autoencoder
	$(STARTER) autoencoder runs/starters/autoencoder
	$(RUN) +experiment=history_starter output_dir=runs/starters/history
	$(STARTER) history runs/starters/history
	$(RUN) +experiment=pyramid_starter output_dir=runs/starters/pyramid
	$(STARTER) pyramid runs/starters/pyramid
	$(RUN) +experiment=wan_starter output_dir=runs/starters/wan
	$(STARTER) wan runs/starters/wan
	$(RUN) +experiment=footage_autoencoder output_dir=runs/starters/footage_autoencoder
	$(STARTER) footage_autoencoder runs/starters/footage_autoencoder
	$(RUN) +experiment=footage_starter output_dir=runs/starters/footage
	$(STARTER) footage runs/starters/footage
	$(RUN) +experiment=removal output_dir=runs/starters/removal
	$(STARTER) removal runs/starters/removal
	$(RUN) +experiment=removal_image output_dir=runs/starters/removal_image
	$(STARTER) removal_image runs/starters/removal_image
	$(RUN) +experiment=ldr output_dir=runs/starters/ldr
	$(STARTER) ldr runs/starters/ldr
	$(RUN) +experiment=tokens_tokenizer output_dir=runs/starters/tokens_tokenizer
	$(STARTER) tokens_tokenizer runs/starters/tokens_tokenizer
	$(RUN) +experiment=tokens_image output_dir=runs/starters/tokens_image
	$(STARTER) tokens_image runs/starters/tokens_image
	$(RUN) +experiment=tokens_interpolation output_dir=runs/starters/tokens_interpolation
	$(STARTER) tokens_interpolation runs/starters/tokens_interpolation
	$(RUN) +experiment=tokens output_dir=runs/starters/tokens
	$(STARTER) tokens runs/starters/tokens
	$(RUN) +experiment=perceiver output_dir=runs/starters/perceiver
	$(STARTER) perceiver runs/starters/perceiver

$(READY): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed; run make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(PIP) --editable .
	touch $@

# DeepSpeed builds against the torch that is installed, and compiles nothing.
$(EXTRAS): $(READY)
	$(PIP) setuptools
	DS_ACCELERATOR=cpu DS_BUILD_OPS=0 $(PIP) --no-build-isolation deepspeed
	$(PIP) --editable '.[dev,deepspeed,optuna,prodigy,slurm]'
	touch $@
