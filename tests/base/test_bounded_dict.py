from gateway.base.bounded_dict import BoundedDict


def test_only_a_new_key_pushes_out_the_oldest():
    kept = BoundedDict(2)
    for key, value in (("a", 1), ("b", 2), ("b", 3)):
        kept[key] = value
    assert kept == {"a": 1, "b": 3}
    kept["c"] = 4
    assert kept == {"b": 3, "c": 4}
