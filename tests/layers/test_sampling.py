import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chisquare

import workbench as wb
from workbench import layers

LOGITS = torch.tensor([0.3, 2.0, -1.0, 1.2, 0.0, 1.0, -0.4, 0.8])
DRAWS = 20_000


def fit(tokens, chances):
    """The p-value of these draws, or 0 if one is impossible."""
    counts = tokens.cpu().bincount(minlength=len(chances)).double()
    chances = chances.double() / chances.double().sum()
    possible = chances > 0
    return (
        0 if counts[~possible].any() else chisquare(counts[possible], chances[possible] * DRAWS)[1]
    )


@pytest.mark.parametrize("source", ["seeds", "lengths", "torch"])
@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({}, range(8)),
        ({"top_k": 3, "temperature": 2.0}, [1, 3, 5]),
        ({"top_p": 0.75}, [1, 3, 5, 7]),
    ],
)
def test_draws_follow_the_distribution(device, source, options, kept):
    steps = torch.arange(DRAWS, device=device)
    randomness = {"seeds": {"seed": steps}, "lengths": {"seed": 7, "lengths": steps}, "torch": {}}
    got = layers.sample(LOGITS.to(device).expand(DRAWS, -1), **options, **randomness[source])
    chances = torch.zeros(8)
    chances[kept] = (LOGITS[kept] / options.get("temperature", 1)).exp()
    assert fit(got.tokens, chances) > 1e-3
    assert fit(got.tokens, chances**1.2) < 1e-6


def test_a_seed_repeats_whatever_else_is_in_the_batch(randn):
    logits, seeds = randn(64, 100), list(range(64))
    first = layers.sample(logits, seed=seeds, lengths=5).tokens
    assert torch.equal(
        layers.sample(logits.flip(0)[:9], seed=seeds[::-1][:9], lengths=5).tokens, first.flip(0)[:9]
    )
    assert torch.equal(layers.sample(logits.cpu(), seed=seeds, lengths=5).tokens, first.cpu())
    for seed, length in (([each + 64 for each in seeds], 5), (seeds, 6)):
        assert (layers.sample(logits, seed=seed, lengths=length).tokens != first).sum() > 40


ROW = st.fixed_dictionaries(
    {
        "temperature": st.sampled_from([0.5, 1.0, 1.7]),
        "top_k": st.sampled_from([0, 1, 4, 99]),
        "top_p": st.sampled_from([0.0, 0.6, 0.9, 1.0]),
        "repetition_penalty": st.sampled_from([0.7, 1.0, 1.5]),
        "no_repeat_ngram": st.integers(0, 4),
        "min_length": st.integers(0, 9),
        "eos": st.integers(0, 11),
        "lengths": st.integers(2, 14),
        "prompt_lengths": st.integers(0, 2),
    }
)


@given(st.lists(ROW, min_size=1, max_size=6))
def test_each_row_is_processed_as_in_transformers(transformers, randn, rows):
    logits, history = randn(len(rows), 16), torch.randint(3, (len(rows), 14))
    logits[:, 12:] = math.nan  # padding
    options, before = {name: [row[name] for row in rows] for name in rows[0]}, randn(len(rows))
    got = layers.sample(
        logits, history=history, vocabulary=12, cumulative_log_probs=before, **options
    )
    for index, row in enumerate(rows):
        steps = [
            transformers.RepetitionPenaltyLogitsProcessor(row["repetition_penalty"]),
            row["no_repeat_ngram"]
            and transformers.NoRepeatNGramLogitsProcessor(row["no_repeat_ngram"]),
            transformers.MinLengthLogitsProcessor(
                row["min_length"] + row["prompt_lengths"], row["eos"]
            ),
            transformers.TemperatureLogitsWarper(row["temperature"]),
            row["top_k"] and transformers.TopKLogitsWarper(row["top_k"]),
            transformers.TopPLogitsWarper(row["top_p"]),
        ]
        scores = logits[index : index + 1, :12].cpu()
        for step in filter(None, steps):
            scores = step(history[index : index + 1, : row["lengths"]], scores)
        expected = scores[0].log_softmax(0)
        torch.testing.assert_close(got.all_log_probs[index].cpu(), expected)
        torch.testing.assert_close(got.log_probs[index].cpu(), expected[int(got.tokens[index])])
    assert got.success.all() and got.log_probs.isfinite().all()
    torch.testing.assert_close(got.cumulative_log_probs, before + got.log_probs)


def test_greedy_rows_and_rows_that_fail(randn, device):
    logits = randn(5, 9)
    logits[1], logits[2, 3], logits[3, 0] = -math.inf, math.nan, math.inf
    got = layers.sample(logits, temperature=[0, 1, 1, 0, 1e-30], top_k=2)
    assert got.success.tolist() == [True, False, False, False, True]
    assert got.tokens.tolist() == [logits[0].argmax(), 0, 0, 0, logits[4].argmax()]
    torch.testing.assert_close(got.all_log_probs[0], logits[0].log_softmax(0))
    if device.type == "cuda":
        heat = torch.tensor([1.0, -1.0], device=device)
        assert layers.sample(randn(2, 9), temperature=heat).success.tolist() == [True, False]


def test_beam_search_agrees_with_transformers(transformers, device):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "vocab_size": 50}
    config = transformers.LlamaConfig(
        **sizes, num_hidden_layers=1, initializer_range=0.3, eos_token_id=None
    )
    model, prompts = (
        transformers.LlamaForCausalLM(config).to(device),
        torch.randint(50, (2, 3)).to(device),
    )
    expected = model.generate(
        prompts,
        num_beams=3,
        num_return_sequences=3,
        max_new_tokens=6,
        length_penalty=0.0,
        return_dict_in_generate=True,
        output_scores=True,
    )
    history = prompts[:, None].expand(-1, 3, -1)
    totals = torch.tensor([[0, -math.inf, -math.inf]] * 2, device=device)
    for _ in range(6):
        logits = model(history.flatten(0, 1)).logits[:, -1].view(2, 3, -1)
        step = layers.beam_step(logits, totals, history=history)
        assert torch.equal(step.history[1, :, :-1], history[1, step.parents[1]])
        history, totals = step.history, step.cumulative_log_probs
    assert torch.equal(history.flatten(0, 1), expected.sequences)
    torch.testing.assert_close(totals.flatten(), expected.sequences_scores, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": -1.0},
        {"temperature": math.nan},
        {"top_p": 1.5},
        {"top_k": 2.5},
        {"top_k": [1, 2, 3]},
        {"seed": "a"},
        {"seed": 2**70},
        {"repetition_penalty": 1.2},
        {"min_length": 3},
        {"min_length": 1, "eos": 8},
        {"vocabulary": 9},
        {"history": torch.zeros(2, 3).long(), "lengths": 4},
    ],
    ids=str,
)
def test_refusals(options):
    with pytest.raises(wb.InvalidArgument):
        layers.sample(torch.zeros(2, 8), **options)
    with pytest.raises(wb.Unimplemented, match="min_p"):
        layers.sample(torch.zeros(2, 8), min_p=0.1)
