from tools import nki_api


def test_the_page_is_current():
    assert nki_api.PAGE.read_text() == nki_api.page(), "run: python -m tools.nki_api"


def test_every_listed_name_is_emulated():
    assert all(status.emulated for names in nki_api.statuses().values() for status in names)


def test_all_of_nki_0_6_is_emulated_and_nearly_all_is_named_in_a_test():
    names = nki_api.statuses()["0.6"]
    assert all(status.emulated for status in names)
    assert sum(status.named_in_a_test for status in names) >= 0.95 * len(names)
