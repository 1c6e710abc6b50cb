"""One of two ranks that share seven clips unevenly. It prints each metric of all clips: alone, then shared."""

import datetime
import json
import sys

import torch
from torch import distributed

from lightning_video import metrics as m

VIDEO, TARGET = torch.rand(2, 7, 3, 8, 12, 12, generator=torch.Generator().manual_seed(0)) * 2 - 1
CAPTIONS = list("abababa")


def features(video):
    return video[:, :, 0, 0, 0]


def scores(rows):
    video, found = VIDEO[rows], {}
    plain = [m.MotionMagnitude(), m.TemporalFlicker(), m.ChunkSeams(3), m.ColourSaturation(), m.Sharpness()]
    cases = [(metric, [(video,)]) for metric in plain]
    cases += [(metric, [(video, TARGET[rows])]) for metric in (m.Psnr(), m.Ssim())]
    judged = m.TextSimilarity(lambda video, captions: features(video)[:, ord(captions[0]) % 3])
    cases += [(metric, [(video, CAPTIONS[rows])]) for metric in (m.Diversity(), judged)]
    for kind in (m.FrechetDistance, m.KernelDistance):
        cases.append((kind(features), [(video, False), (TARGET[rows], True)]))
    for metric, updates in cases:
        for prefix, each in (("Drift of ", m.Drift(metric)), ("", metric)):
            for arguments in updates if len(video) else ():
                each.update(*arguments)
            found[prefix + type(metric).__name__] = float(each.compute())
    return found


rank, alone = int(sys.argv[1]), scores(slice(None))
distributed.init_process_group("gloo", f"file://{sys.argv[2]}", datetime.timedelta(seconds=120), 2, rank)
shared = [scores(slice(split, None) if rank else slice(split)) for split in (5, 7, 0)]
distributed.destroy_process_group()
print(json.dumps([alone, *shared]))
