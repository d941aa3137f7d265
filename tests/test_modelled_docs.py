from tools.modelled_docs import pages


def test_the_modelled_times_in_the_docs_are_todays():
    stale = [path.name for path, text in pages().items() if path.read_text() != text]
    assert not stale, "run python -m tools.modelled_docs"
