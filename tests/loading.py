"""Build models and options in the form that precfix's internal functions take."""

from precfix.model.normalize.load import normalized, read_model
from precfix.options import Options, parse_option
from tests.models import parse


def loaded(text, **weights):
    return normalized(read_model(parse(text, **weights)).model)


def options(**given):
    return Options(**dict(parse_option(key, value) for key, value in given.items()))
