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
    w.print_baselines()
    print("PSNR in chunks", *CHUNKS)
    for seed in w.SEEDS:
        for name, corruption in CORRUPTIONS.items():
            w.fit(regime := w.from_scratch(STEPS, corruption=corruption), STEPS, seed)
            chunks = w.sampled(regime, CHUNKS, first)
            print(f"seed {seed}, {name} corruption:", *(f"{w.fidelity(each):.1f}" for each in chunks), flush=True)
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
