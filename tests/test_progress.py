from moco.runs.progress import Display


def test_a_lasting_wait_for_data_is_said_once_with_what_to_change(caplog):
    display = Display(0, 100)
    for waits, said in (([0.9] * 4 + [0.0] + [0.9] * 4, 0), ([0.9] * 20, 1)):
        for wait in waits:
            display.show({"step": 1, "data_wait": wait})
        assert caplog.text.count("data.workers") == said
