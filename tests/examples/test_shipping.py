from examples import shipping


def test_the_credit_is_given_once_and_the_shipment_is_called_back(capsys):
    shipping.main()
    printed = capsys.readouterr().out
    assert "credit_customer: Credited 5.00." in printed
    assert 'ship_replacement: {"tracking":"1Z-A-1"}' in printed
    assert "Credits: [('u-17', 500)]" in printed
