"""Random sampling settings, on which every sampler must agree with the reference one."""

from camshaft.protocol.messages import Sampling

VOCAB = 1001


def random_sampling(rng):
    return Sampling(
        seed=rng.randint(-(2**63), 2**63 - 1),
        temperature=rng.choice([0.0, 1e-5, 0.3, 1.0, 5.0, 1e6]),
        top_k=rng.choice([0, 0, 1, 7, 1000]),
        top_p=rng.choice([1.0, 1.0, 0.9, 0.31, 1e-9]),
        min_p=rng.choice([0.0, 0.0, 0.05, 1.0]),
        presence_penalty=rng.choice([0.0, 1.5, -2.0]),
        frequency_penalty=rng.choice([0.0, 0.7]),
        repetition_penalty=rng.choice([1.0, 1.0, 0.5, 1.8]),
        logit_bias={rng.randrange(20): rng.uniform(-9, 9) for _ in range(rng.choice([0, 6]))},
        stop_token_ids=list(range(10)),
        min_tokens=rng.choice([0, 10]),
        logprobs=5,
        prompt_logprobs=5,
    )
