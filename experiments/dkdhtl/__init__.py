"""The dkdHTL paper (Yu et al., 2020): m-MNIST, Office-31 and in-hospital mortality."""
