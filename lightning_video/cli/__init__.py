"""The code behind the commands: Hydra, sweeps, help and the reference."""
