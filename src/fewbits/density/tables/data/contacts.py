"""Ways to reach a person or their machine: known by their form, or by the column's name."""

import re

from fewbits.density.tables.data.cells import Cells
from fewbits.density.tables.data.identifiers import NAMED_AS_THING, NAMED_AS_THING_CODE

_PERSONAL = (
    r"e ?mail|(tele)?phone|tele?fono?|mobile|fax|ssn|iban|passport|password|(first|last|full|user|sur) ?name"
    r"|ip( ?v[46])?|addr|address|street|(ship|bill|deliver|sold) ?to"
    r"|\w*(anschrift|adresse|strasse)|adres|straat|rue|direcci[oó]n|domicilio|calle|indirizzo|endereço|адрес|地址|住所"
)
NAMED_AS_PERSONAL = re.compile(rf"\b({_PERSONAL})( (no|number|line))?( ?\d)?$")
NAMED_AS_VERSION = re.compile(r"\b(version|build|release|firmware|section)\b")
NAMED_AS_DRIVE = re.compile(r"\b(drive|drivetrain|storage|product|item)\b")  # "4 Wheel Drive" is no street

ONLINE = r"\S@\S+\.\w|^https?://|^@\w+$"
COORDINATES = r"^\(?-?\d{1,3}\.\d{4,}, ?-?\d{1,3}\.\d{4,}\)?$"
IPV4 = r"^(?:\d{1,3}\.){3}\d{1,3}(?:[:/]\d+)?$"
IPV6_OR_MAC = r"(?i:^\[?(?:[0-9a-f]{0,4}:){5}|^\[?[0-9a-f:]*::[0-9a-f]|^(?:[0-9a-f]{2}-){5})"
LONG_NUMBER = r"[0-9a-fA-F]{8}-[0-9a-fA-F]{4}-|[0-9][-0-9 ]{8}[0-9]|\(\d{2,5}\) ?\d{3}|\b\d{3}\.\d{3}\.\d{4}\b"

_HOUSE = r"\d{1,5} ?[a-z]?"
_STREET_LAST = (
    r"st|street|rd|road|ave?|avenue|blvd|boulevard|ln|lane|dr|drive|ct|court|way|pl|place|terrace|close|crescent"
    r"|square|circle|parkway|pkwy|highway|hwy|trail|gardens|grove|mews"
)
_STREET_FIRST = (
    r"rue|avenue|boulevard|chemin|allée|impasse|quai|calle|avenida|paseo|plaza|rua|via|viale|vicolo|strada|corso"
    r"|piazza|ul|ulica|al|aleja|plac"
)
_STREET_ENDING = r"straße|strasse|str\.|weg|platz|allee|gasse|damm|ufer|straat|laan|gracht|gatan|vägen|vej|gade|veien"
STREET_ADDRESS = (
    rf"(?i:(?:^|, ){_HOUSE},? [^&]+ (?:{_STREET_LAST})\b[^&]*$"  # "8 Ave & W 31 St" is a corner
    rf"|(?:^|, )(?:{_HOUSE},? (?:{_STREET_FIRST})\b|(?:{_STREET_FIRST})\.? \D+ \d)"
    rf"|(?:{_STREET_ENDING}) ?\d|\bp\.? ?o\.? box \d|\bpostfach \d"
    r"|\D \d+[a-z]?, \d{4,5},? \D)"  # a house number, then a postcode and a town
)
NUMBERED_PLACE = r"\d{1,5}[A-Za-z]?,? [A-ZÀ-Þ]\D+ [A-ZÀ-Þ].+|[A-ZÀ-Þ]\D{3,} \d{1,4} ?[a-z]?(?:,.*)?"


def _are_numbered_places(cells: Cells) -> bool:
    """Such as "12 Oak Hollow" and "Am Markt 3". In "Zone 12" or "12 Months" only the number changes."""
    texts = cells.texts[:500]
    n_names = texts.str.replace(r"\d+", "", regex=True).nunique()
    numbers = texts.str.extract(r"(\d+)")[0].dropna().astype(float)
    is_a_numbered_list = numbers.is_unique and numbers.max() <= 1.5 * len(numbers)
    are_varied = min(n_names, 2 * numbers.nunique()) >= max(3, 0.6 * len(texts)) and not is_a_numbered_list
    return texts.str.fullmatch(NUMBERED_PLACE).mean() >= 0.7 and are_varied


def are_contact_details(cells: Cells) -> bool:
    forms = [ONLINE, COORDINATES, IPV6_OR_MAC]
    if not NAMED_AS_VERSION.search(cells.label):
        forms.append(IPV4)
    if not NAMED_AS_THING_CODE.search(cells.label):
        forms.append(LONG_NUMBER)
    if not NAMED_AS_DRIVE.search(cells.label):
        forms.append(STREET_ADDRESS)
    if cells.texts.str.contains("|".join(forms)).mean() > 0.3:
        return True
    return not NAMED_AS_THING.search(cells.label) and _are_numbered_places(cells)
