"""Whether texts are places, jobs or the like. Many are people's names too, so a column is judged as a whole."""

import re
from functools import cache

import numpy as np
import pandas as pd

from fewbits.density.tables.data.names import EVERYDAY_WORDS, faker_lists, share_of_names

MIN_TIED = 5  # so many people are not all called after cities by chance

# Kinds of things that Faker does not list, and that are often called after people or lend them their names.
CITIES = """atlanta, austin, baltimore, barcelona, birmingham, boston, bradford, brisbane, bristol, brooklyn, calgary,
    charlotte, chicago, cleveland, columbus, dallas, denver, detroit, florence, geneva, glasgow, hamilton, houston,
    leeds, liverpool, los angeles, lyon, manchester, melbourne, memphis, miami, milan, montreal, munich, nashville,
    oakland, orlando, oxford, perth, philadelphia, phoenix, portland, raleigh, richmond, san antonio, san diego,
    san francisco, san jose, seattle, sheffield, sydney, toronto, vancouver, venice, york"""
MAKES = """acura, alfa romeo, aston martin, audi, bentley, bmw, buick, cadillac, chevrolet, chrysler, citroen, citroën,
    dacia, dodge, ferrari, fiat, ford, gmc, honda, hyundai, infiniti, isuzu, jaguar, jeep, kawasaki, kia, lamborghini,
    land rover, lexus, lincoln, maserati, mazda, mercedes, mercedes-benz, mercury, mini, mitsubishi, nissan, opel,
    peugeot, porsche, ram, renault, rolls-royce, saab, seat, skoda, subaru, suzuki, tesla, toyota, vauxhall,
    volkswagen, volvo, vw, yamaha"""
PLANTS = """almond, anise, apple, ash, banana, barley, basil, bay, bean, beech, berry, birch, caraway, cardamom, cedar,
    cherry, chervil, chives, cilantro, cinnamon, clove, clover, coriander, corn, cumin, dahlia, daisy, dill, elm,
    fennel, fern, fig, fir, garlic, ginger, grape, hazel, heather, holly, iris, ivy, jasmine, juniper, kale, kiwi,
    laurel, lavender, lemon, lily, lime, mace, mango, maple, marjoram, melon, mint, nutmeg, oak, oats, olive, onion,
    orange, orchid, oregano, paprika, parsley, peach, pear, pepper, pine, plum, poppy, rice, rose, rosemary, rowan,
    rye, saffron, sage, sorrel, spruce, tarragon, thyme, tulip, turmeric, vanilla, violet, walnut, wheat, willow"""
ANIMALS = """badger, bass, bear, beaver, bee, buck, bull, carp, cat, cod, cow, crane, crow, deer, dog, dove, duck,
    eagle, elk, falcon, finch, fox, goat, goose, hare, hawk, heron, herring, horse, jay, lamb, lark, lion, lynx,
    moose, mouse, otter, owl, perch, pig, pike, rabbit, raven, robin, salmon, seal, sheep, sparrow, starling, swan,
    swift, tiger, trout, tuna, wolf, wren"""
MINERALS = """agate, amber, amethyst, beryl, bronze, clay, copper, coral, crystal, diamond, emerald, flint, garnet,
    gold, granite, iron, ivory, jade, jasper, marble, onyx, opal, pearl, platinum, quartz, ruby, sand, sapphire,
    silver, slate, topaz"""
TRADES = """baker, barber, brewer, butcher, butler, carpenter, chef, cook, farmer, fisher, gardener, hunter, judge,
    mason, miner, painter, pilot, plumber, porter, potter, sailor, shepherd, singer, tailor, waiter, weaver"""


@cache
def _vocabularies() -> list[frozenset[str]]:
    from faker.providers import color, geo
    from faker.providers.job import en_US as jobs
    from faker.providers.lorem import en_US as english

    def listed(words: str) -> set[str]:
        return set(re.split(r",\s+", words))

    places = faker_lists("address", "^(states|provinces|counties|regions|countries)$")
    places |= {place[2] for place in geo.Provider.land_coords} | listed(CITIES)
    job_titles = {title.partition(",")[0] for title in jobs.Provider.jobs}
    vocabularies = (
        places,
        job_titles | {title.split()[-1] for title in job_titles} | listed(TRADES),
        faker_lists("person", "^language_names$"),
        {*color.Provider.all_colors, *english.Provider.parts_of_speech["noun"], *EVERYDAY_WORDS},
        *map(listed, (MAKES, PLANTS, ANIMALS, MINERALS)),
    )
    return [frozenset(map(str.casefold, words)) for words in vocabularies]


def are_listed_things(texts: pd.Series) -> bool:
    """Most are things of one kind, and that kind accounts for them better than people's names do."""
    words = texts[:500].str.casefold().tolist()
    share = max(np.mean([word in vocabulary for word in words]) for vocabulary in _vocabularies())
    lead = share - share_of_names(texts)
    return bool(share >= 0.5 and (lead > 0 or (lead == 0 and len(words) >= MIN_TIED)))
