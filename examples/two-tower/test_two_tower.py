from localecb.testing import RankerContract


class TestTwoTower(RankerContract):
    ranker_name = "two-tower"
    settings = {"two_tower.train_every": 250}
