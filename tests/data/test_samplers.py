import numpy as np

from senet_gluon.data.samplers import HardExampleSampler

COUNT = 203


def create_sampler():
    return HardExampleSampler(COUNT, batch_size=10, seed=0, max_round_count=4, epochs=3)


def run_epoch(sampler, epoch, errors, start=0):
    for sampled in sampler.iterate_rounds(epoch, start):
        assert sampled.disables_shift_and_erase == (epoch == 2)
        for indices in sampled.index_batches[sampled.start :]:
            sampler.update_errors(indices, errors[indices])
            yield indices


def count_draws(sampler, epoch, errors):
    batches = list(run_epoch(sampler, epoch, errors))
    assert (len(batches), sum(map(len, batches))) == (sampler.batch_count, COUNT)
    return np.bincount(np.concatenate(batches), minlength=COUNT)


def test_first_epoch_is_a_full_pass_and_later_rounds_include_every_hard_sample():
    sampler, is_hard = create_sampler(), np.arange(COUNT) % 20 == 0
    assert (count_draws(sampler, 0, 0.9 * is_hard) == 1).all()
    counts = count_draws(sampler, 1, 0.9 * is_hard)
    assert (counts[is_hard] == 4).all()
    assert 0.7 < counts[~is_hard].mean() < 1
    assert (count_draws(sampler, 2, 0.9 * is_hard)[is_hard] == 2).all()


def test_mostly_hard_data_gets_full_passes():
    sampler, errors = create_sampler(), np.linspace(0, 0.9, COUNT)
    assert all((count_draws(sampler, epoch, errors) == 1).all() for epoch in range(3))


def test_stored_errors_suffice_to_resume_at_any_step():
    before, after = np.random.default_rng(0).random((2, COUNT)) ** 9
    sampler = create_sampler()
    list(run_epoch(sampler, 0, before))
    steps = [(indices, sampler.errors.copy()) for indices in run_epoch(sampler, 1, after)]
    for start, (_, errors) in enumerate(steps, 1):
        resumed = create_sampler()
        resumed.errors[:] = errors
        for indices, (expected, _) in zip(run_epoch(resumed, 1, after, start), steps[start:], strict=True):
            np.testing.assert_array_equal(indices, expected)
