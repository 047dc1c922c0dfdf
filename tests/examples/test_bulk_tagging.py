from examples import bulk_tagging


def test_every_contact_is_tagged_once(capsys):
    bulk_tagging.main()
    printed = capsys.readouterr().out
    assert '"total":1000,"succeeded":998,"failed":2' in printed
    assert "Failed: ['c-7', 'c-500']" in printed
    assert "1000 tags, 1000 of them different" in printed
