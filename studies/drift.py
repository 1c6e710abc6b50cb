"""What history corruption does for drift: long rollouts of models that are trained with and without it."""

import argparse
from pathlib import Path

import _world as w

from lightning_video import options as o

STEPS = 1000
CHUNKS = (1, 4, 16, 32, 64)
CORRUPTIONS = {"without": None, "with": o.Corruption(short=0.5, mid=0.5, long=0.5)}


def main(picture: Path) -> None:
    first, rows = w.true_chunks(), {}
    w.print_baselines(CHUNKS)
    print("PSNR against the nearest true chunk / against that of the same time, in chunks", *CHUNKS)
    for seed in w.SEEDS:
        for name, corruption in CORRUPTIONS.items():
            w.fit(regime := w.from_scratch(STEPS, corruption=corruption), STEPS, seed)
            chunks = w.sampled(regime, CHUNKS, first)
            scores = (f"{w.fidelity(x):.1f}/{w.in_time(x, n):.1f}" for n, x in zip(CHUNKS, chunks, strict=True))
            print(f"seed {seed}, {name} corruption:", *scores, flush=True)
            for number in range(len(w.SUBJECTS)):
                rows.setdefault((number, name), [each[number] for each in (first, *chunks)])
        order, titles = sorted(rows, key=lambda row: row[0]), ["Given", *(f"Chunk {number}" for number in CHUNKS)]
        w.write_sheet(
            [rows[row] for row in order], [f"{name.title()}\ncorruption" for _, name in order], titles, picture
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("picture", type=Path, help="where to draw the first seed's rollouts")
    main(parser.parse_args().picture)
