"""Samples are known again in batches of another size, padding or precision."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.utils.rnn import pad_sequence

from harness.events.samples import data_in, match_samples, samples_of

texts = st.lists(st.lists(st.integers(1, 50), min_size=2, max_size=9), min_size=2, max_size=8)


def matched(ours, theirs):
    return match_samples(
        *([samples_of(data_in(batch)) for batch in side] for side in (ours, theirs))
    )


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(texts, st.sampled_from(["left", "right"]), st.randoms(use_true_random=False))
def test_texts_match_however_they_are_cut_and_padded(rows, side, draw):
    def batch(own):
        tokens = pad_sequence(list(map(torch.tensor, own)), True, padding_side=side)
        return {"attention_mask": tokens != 0, "input_ids": tokens}

    shuffled, cut = draw.sample(rows, len(rows)), draw.randrange(1, len(rows))
    assert matched([batch(shuffled[:cut]), batch(shuffled[cut:])], [batch(rows)]).is_same
    assert not matched([batch([[51, 52, 53], *shuffled[1:]])], [batch(rows)]).is_same


def test_images_match_when_rounded_or_flattened_and_others_do_not():
    images = torch.randn(12, 3, 5, 5, generator=torch.Generator().manual_seed(0)) + 3
    halves = [images[:8:2].bfloat16(), images[1:8:2].flatten(1).bfloat16()]
    assert matched(halves, [images[:8]]).is_same
    assert matched(halves, [images[4:]]) == (8, 8, 4)


def test_a_batch_with_time_first_matches_by_its_values():
    tokens = torch.arange(40).view(10, 4)
    assert matched(tokens.chunk(2, dim=1), [tokens]).is_same
    assert not matched(tokens.chunk(2, dim=1), [tokens + 1]).is_same
