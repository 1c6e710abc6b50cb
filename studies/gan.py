"""What the GAN does for a student whose teacher learnt from faded clips. Only the GAN shows it real ones."""

from pathlib import Path

import _world as w

from lightning_video import options as o
from lightning_video import regimes

TEACHER_STEPS, STEPS = 400, 400
CONTRAST = 0.6  # of the clips that the teacher learns from
GANS = {
    "no GAN": None,
    "the GAN at Helios's weights": o.Gan(blocks=(0,), width=64, r1=o.Penalty()),
    # DMD's gradient shrinks with the size of a chunk, and the GAN's does not. So small chunks need larger weights.
    "the GAN at larger weights": o.Gan(
        blocks=(0,), width=64, generator_weight=1.0, critic_weight=0.1, r1=o.Penalty(weight=1.0)
    ),
}


def student_of(teacher: Path, gan: o.Gan | None) -> regimes.DMDRegime:
    def trained(lr: float, updates: int) -> o.Role:
        decay = o.Decay(start=updates // 2, end=updates, floor=0.1)
        return o.Role(weights=teacher, optim=o.Optim(lr=lr, betas=(0.0, 0.999), clip=10.0, decay=decay))

    return regimes.DMDRegime(
        student=trained(2e-4, STEPS // 2),
        critic=trained(6e-4, STEPS),
        teacher=o.Role(weights=teacher),
        sampler=o.StepListSampler(timesteps=(1000, 500), shift=3.0),
        ratio=2,
        teacher_guidance=0.0,
        gan=gan,
        **w.SHARED,
    )


def main() -> None:
    first = w.true_chunks()

    def report(name: str, regime: regimes.Regime) -> None:
        (made,) = w.sampled(regime, [1], first)
        contrast = made.std((3, 4)).mean() / first.std((3, 4)).mean()
        print(f"seed {seed}, {name}: {w.fidelity(made):.1f} dB, {contrast:.2f} of the true contrast", flush=True)

    w.print_baselines()
    for seed in w.SEEDS:
        teacher = w.fit(regime := w.from_scratch(TEACHER_STEPS), TEACHER_STEPS, seed, CONTRAST)
        report("the teacher", regime)
        for name, gan in GANS.items():
            w.fit(student := student_of(teacher, gan), STEPS, seed)
            report(f"the student with {name}", student)


if __name__ == "__main__":
    main()
