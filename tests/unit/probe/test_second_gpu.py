import subprocess
import sys


def test_a_model_on_the_second_gpu_is_timed_there(project):
    script = project.write(
        """
        import torch
        from ampdoctor.probe import wire
        from ampdoctor.probe.torch.local import LocalAdapter

        class OnSecondGpu(torch.nn.Parameter):
            device = torch.device("cuda:1")

        class Event:
            def __init__(self, enable_timing): pass
            def record(self, stream): print("record", stream)

        torch.cuda.Event = Event
        torch.cuda.current_stream = lambda index=0: index
        torch.cuda.get_sync_debug_mode, torch.cuda.is_current_stream_capturing = lambda: 1, bool
        for name in ("synchronize", "memory_allocated", "reset_peak_memory_stats", "max_memory_allocated"):
            setattr(torch.cuda, name, lambda index=0, name=name: print(name, index) or 0)
        model = torch.nn.Linear(2, 2, bias=False)
        model.weight = OnSecondGpu(model.weight.data)
        model.forward = lambda x: x
        adapter = LocalAdapter(lambda: model(torch.ones(2)), wire.Measuring(), "")
        adapter.first_step()
        adapter.user_timers._markers.start()
        adapter.run(wire.Request(wire.TimeBlock(2)))
        """
    )
    output = subprocess.run([sys.executable, script], check=True, capture_output=True, text=True).stdout
    calls = ("synchronize", "memory_allocated", "reset_peak_memory_stats", "max_memory_allocated", "record")
    assert set(output.splitlines()) == {f"{name} 1" for name in calls}
