from tests.harness import TINY


def test_a_running_job_puts_back_every_key_and_trains_on(supervisor):
    job = supervisor(*TINY, "--tp", 1, "--pp", 1, "--nproc-per-node", 1)
    job.wait_running(step=3)
    client = job.redis
    client.set("terminate_ctl", "nonsense")
    job.wait_for(lambda: client.get("last_error") and client.get("terminate_ctl") == "None")
    names = set(client.keys()) - {"failslow:inbox"}
    assert {"failslow:order", "total_num_layers", "pp_offset_0", "dp_version"} <= names
    client.delete(*names)
    job.wait_for(lambda: client.exists(*names) == len(names), "the deleted keys", seconds=30)
    assert job.advance(3)["generation"] == 1
    job.stop()
