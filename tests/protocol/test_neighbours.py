from raypool.protocol.engine import GpuShares


def test_an_engine_without_an_encoder_beside_it_has_its_gpus_to_itself():
    assert GpuShares.tightest([]) == GpuShares(free=1, encoders=0)


def test_the_encoders_of_one_gpu_add_up_and_the_fullest_gpu_counts():
    reports = [(0, GpuShares(0.5, 0.125)), (0, GpuShares(0.5, 0.125)), (1, GpuShares(0.25, 0.125))]
    assert GpuShares.tightest(reports) == GpuShares(free=0.25, encoders=0.25)


def test_encoders_hold_no_more_than_is_in_use():
    assert GpuShares.tightest([(0, GpuShares(0.75, 0.25))] * 2).encoders == 0.25
