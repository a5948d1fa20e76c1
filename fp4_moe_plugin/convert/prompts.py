"""What a model is asked when it writes its own calibration text."""

import itertools
import random

_SUBJECTS = (
    "the fall of an ancient empire",
    "a naval battle of the twentieth century",
    "the career of a film actor",
    "a pop album and its reception",
    "a football season",
    "a tropical storm",
    "a species of bird",
    "the immune system",
    "the chemistry of batteries",
    "black holes",
    "a river and the towns along it",
    "inflation and interest rates",
    "contract law",
    "an election campaign",
    "a medieval cathedral",
    "free will",
    "baking bread",
    "a Persian astronomer",
    "a state highway and its junctions",
    "an episode of a television comedy",
    "a role-playing video game",
    "an infantry regiment in the First World War",
    "a test cricketer",
    "a poisonous mushroom",
    "a Hindu temple and its legends",
    "a Renaissance painter",
    "a railway line and its stations",
    "a king of Scotland",
    "a Victorian novel and its critics",
    "a skyscraper in New York",
    "a civil rights leader",
    "an African country's independence",
    "a dinosaur and its fossils",
    "a symphony and its first performance",
    "a famous murder trial",
    "an expedition to Antarctica",
    "a jet airliner",
    "a volcano's eruption",
    "a university and its founders",
    "a chemical element",
)
_ABOUT_A_SUBJECT = (
    "Write an encyclopedia article about {}, with names, dates and figures.",
    "Write a news report on {}.",
    "Explain {} to a curious student.",
    "Write a short story, with dialogue, that involves {}.",
    "Write a passage from the middle of a scholarly book on {}. Quote sources, and use no lists or headings.",
    "Tell the detailed history of {} in one long paragraph. Choose a little-known example.",
)
_PROGRAMS = (
    "parses a configuration file",
    "keeps a cache with a size limit",
    "finds the shortest path in a graph",
    "retries a web request",
    "formats a table of text",
    "tests a class for bank accounts",
    "walks a tree of folders",
)
_LANGUAGES = ("Python", "JavaScript", "C++", "Python", "Java", "Rust", "Python", "Go", "Bash", "SQL")
_PROBLEMS = (
    "prices and discounts",
    "speed and time",
    "fractions of a group of people",
    "ages in a family",
    "probability",
    "areas and volumes",
    "a quadratic equation",
    "derivatives and integrals",
    "prime numbers",
)
_ABOUT_A_PROBLEM = (
    "Make up a word problem about {}, and solve it step by step.",
    "Give three exercises on {}, each with a worked answer.",
)
_OTHERS = (
    "请介绍一下中国古代的四大发明。",
    "Erkläre, wie ein Elektromotor funktioniert.",
    "Escribe una carta a un amigo sobre tus vacaciones.",
    "Raconte l'histoire de la Révolution française.",
    "日本の四季について説明してください。",
    "Расскажи, как устроена Солнечная система.",
    "اكتب مقالاً قصيراً عن أهمية الماء.",
    "Explique como funciona uma vacina.",
    "Describe three books as JSON, with their authors, years and plots.",
    "Compare four ways to travel in a Markdown table.",
    "I had a hard week at work. What should I say to my manager?",
)


def prompts(count: int) -> list[str]:
    """Always the same. Of every eight, five ask for prose, and one each for code, maths and something else."""
    shuffler = random.Random(0)

    def endless(texts: list[str]) -> "itertools.cycle[str]":
        return itertools.cycle(shuffler.sample(texts, len(texts)))

    prose = endless([form.format(subject) for form in _ABOUT_A_SUBJECT for subject in _SUBJECTS])
    code = endless(
        [f"Write {language} code that {job}. Give only code." for language in _LANGUAGES for job in _PROGRAMS]
    )
    maths = endless([form.format(problem) for form in _ABOUT_A_PROBLEM for problem in _PROBLEMS])
    turns = itertools.cycle([prose, code, prose, maths, prose, endless(list(_OTHERS)), prose, prose])
    return [next(kind) for kind in itertools.islice(turns, count)]
