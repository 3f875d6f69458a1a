"""RoBERTa and XLM-RoBERTa: BERT, with positions that begin after the padding token's id."""

from camshaft.frontend.model.families import bert
from camshaft.frontend.model.families.options import Description, Fields

ARCHITECTURES = "XLMRobertaModel", "XLMRobertaForMaskedLM", "RobertaModel", "RobertaForMaskedLM"


def describe(given: Fields) -> Description:
    model = bert.describe(given)
    first = given.get("pad_token_id", 1) + 1
    longest = model["max_position_embeddings"] - first
    return model | {"first_position": first, "max_position_embeddings": longest}


def classifier(given: Fields) -> Description:
    return bert.classifier(given, "classifier.dense", "classifier.out_proj")
