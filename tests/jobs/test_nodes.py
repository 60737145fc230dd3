"""Real Megatron jobs on several supervisors."""

import signal

import pytest

from tests.harness import NO_SNAPSHOTS, TINY, cluster_arguments, fill, free_port

PP2 = (*TINY, "--tp", 1, "--pp", 2)
PP2_DP2 = (*PP2, "--nproc-per-node", 4)


@pytest.fixture
def node(supervisor):
    port = free_port()

    def start(rank, *arguments, name=None, **options):
        where = cluster_arguments(2, rank)
        return supervisor(
            *PP2, *where, *arguments, name=name or f"node{rank}", port=port, **options
        )

    return start


@pytest.mark.slow
def test_layers_move_between_nodes_that_share_no_folder(node, reference):
    # Node 1 starts first.
    second, first = (node(rank, "--nproc-per-node", 2) for rank in (1, 0))
    first.wait_running()
    assert "can recover only from snapshots" in first.console()
    first.redis.mset({"pp_num_layers_0": 1, "pp_num_layers_1": 3, "terminate_ctl": 123})
    workers = first.wait_running(generation=2)["workers"]
    assert [(w["node"], w["layers"]) for w in workers] == [(0, [0])] * 2 + [(1, [1, 2, 3])] * 2
    assert "all nodes share" in first.command("restart", "--disk").stderr
    first.must("reassign", "2,0,3,1")
    first.must("repartition", "3,1")
    workers = first.advance(2)["workers"]
    assert [(w["node"], len(w["layers"])) for w in workers] == [(1, 3), (0, 3), (1, 1), (0, 1)]
    assert not list(first.folder.parent.rglob("*.distcp"))

    # An agent that is many steps late holds up neither training nor the ranks' agreement.
    late_agent = second.descendant("failslow-run")
    late_agent.suspend()
    first.redis.mset({"batch_distribution": "[3, 1]", "dp_version": 1})
    lines = first.output().count("lm loss")
    first.wait_for(lambda: first.output().count("lm loss") > lines + 8, "steps without the agent")
    late_agent.resume()
    first.wait_for(lambda: first.status()["micro_batches"] == [3, 1], "the new micro-batches")

    second.process.terminate()
    for each in (first, second):
        each.finish(128 + signal.SIGTERM)
    assert [step["step"] for step in first.steps()] == list(range(1, len(first.steps()) + 1))
    assert len(first.events("generation_started")) == 4
    assert [p.name for p in second.logdir.glob("log_*")] == [first.run_folder.name[:-1] + "1"]
    assert all(list(each.logdir.glob("checkpoints/parts/*/*.distcp")) for each in (first, second))
    reference.check(PP2_DP2, first.losses())

    for again in [node(rank, "--nproc-per-node", 2) for rank in (0, 1)]:
        again.finish(1)
        assert "was saved in parts" in again.console()


@pytest.mark.nodes
def test_lost_and_drained_nodes_are_replaced(node, reference, tmp_path):
    shared = ("--ckpt-dir", tmp_path / "shared", "--save-interval", 10, "--node-timeout", 3)
    shared += ("--allow-requeue",)
    first, second = node(0, *shared), node(1, *shared)
    first.wait_for_event("checkpoint_saved")
    first.must("repartition", "1,3")

    first.kill()
    first = node(0, *shared)
    assert first.wait_running(generation=3)["layers"] == [1, 3]

    spare = node(2, *shared, "--spare")
    first.wait_for(lambda: first.status()["spares"], "the spare")
    second.kill()
    assert first.wait_for_event("worker_failed")["ranks"] == [1]
    first.wait_running(generation=4)
    assert "[rank 1]" in first.wait_for(spare.output)

    # The lost node comes back to find its place taken, so it is the spare now.
    second = node(1, *shared)
    first.wait_for(lambda: first.status()["spares"], "the second spare")
    first.must("drain", 0)
    assert not [p for p in first.descendants() if p.name().startswith("failslow-rank")]

    first.must("drain", 1)
    for each in (first, second, spare):
        each.finish(75)
    assert (first.run_folder / "exclude_nodes.txt").read_text().strip()
    generations = [event["generation"] for event in first.events("generation_started")]
    assert generations == [1, 2, 3, 4, 5]
    reference.check(PP2, first.losses())


@pytest.mark.slow
def test_the_others_save_and_exit_when_node_0_is_gone_for_good(node, tmp_path):
    shared = ("--ckpt-dir", tmp_path / "shared", "--node-timeout", 3)
    first, second = node(0, *shared), node(1, *shared, "--join-timeout", 12)
    first.wait_running()
    first.descendant("failslow-run").suspend()
    first.descendant("redis-server").kill()
    second.finish(1)
    assert "No word from node 0" in second.console() and "is saved" in second.console()
    assert list((tmp_path / "shared").glob("iter_*"))


@pytest.mark.slow
def test_with_no_room_in_memory_and_no_shared_folder_a_restart_is_refused(node, small_disk):
    first, second = node(0, *NO_SNAPSHOTS), node(1, *NO_SNAPSHOTS, memory=small_disk(8))
    first.wait_running()
    filler = fill(second.memory)

    def refusal():
        return "node 1 needs" in first.command("restart").stderr

    first.wait_for(refusal, "the refusal")
    filler.unlink()
    first.advance(2)
