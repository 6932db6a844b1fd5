"""Any text as ASCII that pdflatex sets with no package, and a guess at its width."""

import re
import unicodedata

from cwbench.leaderboard.headings import printable

# Each word is a sign followed by the name of its command.
_MATHEMATICS = (
    "↑uparrow ↓downarrow →rightarrow ←leftarrow ↔leftrightarrow ≥geq ≤leq ≠neq ≈approx ±pm ×times "
    "÷div ·cdot ∞infty µmu αalpha βbeta γgamma δdelta εvarepsilon ζzeta ηeta θtheta ιiota κkappa "
    "λlambda μmu νnu ξxi πpi ρrho σsigma ςvarsigma τtau υupsilon φvarphi χchi ψpsi ωomega ΓGamma "
    "ΔDelta ΘTheta ΛLambda ΞXi ΠPi ΣSigma ΦPhi ΨPsi ΩOmega"
)
_COMMANDS = (
    "\\textbackslash ~textasciitilde ^textasciicircum <textless >textgreater |textbar "
    "`textasciigrave °textdegree ²texttwosuperior ³textthreesuperior …dots £pounds "
    "ßss æae ÆAE œoe ŒOE øo ØO łl ŁL ıi"
)
_SIGNS = (
    {sign: f"\\{sign}" for sign in "&%$#_{}"}
    | {word[0]: f"$\\{word[1:]}$" for word in _MATHEMATICS.split()}
    | {word[0]: f"\\{word[1:]}{{}}" for word in _COMMANDS.split()}
    | {"[": "{[}", "]": "{]}", '"': r'\texttt{"}', "–": "{--}", "—": "{---}", "−": "$-$"}
    | {"‘": "{`}", "’": "{'}", "“": "{``}", "”": "{''}"}
)
_ACCENTS = dict(
    zip(
        "\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0323\u0327",
        "`'^~=u.\"rHvdc",
        strict=True,
    )
)
_BREAK = r"\allowbreak{}"


def escaped(text: str, room: float) -> str:
    """A word wider than `room` ems may be broken: after an underscore, or else where it must."""
    words = unicodedata.normalize("NFC", printable(text)).split()
    latex = " ".join(_BREAK.join(map(_spelt, _pieces(word, room))) for word in words)
    return re.sub(r"(?<!\{)(?<!\{-)-(?=-)", "-{}", latex)


def width(text: str) -> float:
    """In ems of Computer Modern, and rather too much than too little."""
    return sum(map(_width, text))


def _pieces(word: str, room: float) -> list[str]:
    if width(word) <= room:
        return [word]
    pieces = [""]
    for letter in word:
        if pieces[-1].endswith("_") or width(pieces[-1] + letter) > room:
            pieces.append("")
        pieces[-1] += letter
    return pieces


def _spelt(text: str) -> str:
    return "".join(_letter(letter) or f"{{[}}U+{ord(letter):04X}{{]}}" for letter in text)


def _letter(letter: str) -> str | None:
    """None for one that TeX's standard fonts lack."""
    if letter in _SIGNS or letter.isascii():
        return _SIGNS.get(letter, letter)
    base, *marks = list(unicodedata.normalize("NFD", letter))
    if base.isascii() and base.isalpha() and len(marks) == 1 and marks[0] in _ACCENTS:
        return f"\\{_ACCENTS[marks[0]]}{{{base}}}"
    return None


def _width(letter: str) -> float:
    if _letter(letter) is None:
        return 5.2
    if letter in "il.,:;!'[]|":
        return 0.28
    if letter in " fjrst()-":
        return 0.39
    if letter in "–_{}/\\" or (letter.isascii() and letter.isalnum() and letter not in "mwMW"):
        return 0.78 if letter.isupper() else 0.53
    return 1.05
