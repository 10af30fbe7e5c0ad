using System.Globalization;
using System.Text;
using System.Text.RegularExpressions;

/// <summary>The tokenizer of uncased BERT models.</summary>
sealed class WordPiece(string[] pieces)
{
    const int LongestWord = 100;
    static readonly Regex Special = new(@"(\[(?:PAD|UNK|CLS|SEP|MASK)\])");

    readonly Dictionary<string, long> vocabulary = pieces.Index().ToDictionary(each => each.Item, each => (long)each.Index);

    /// <summary>In invariant mode, Normalize leaves accents where they are and does not say so.</summary>
    public static bool CanDecompose => "\u00e9".Normalize(NormalizationForm.FormD).Length == 2;

    public long[] Encode(string text) =>
    [
        .. Special.Split($"[CLS]{text}[SEP]")
            .SelectMany((part, place) => place % 2 == 1 ? [part] : Words(part).SelectMany(Split))
            .Select(piece => vocabulary[piece]),
    ];

    /// <summary>In lower case, without accents or invisible characters.</summary>
    static string[] Words(string text) => string.Concat(
        string.Concat(text.EnumerateRunes().Where(IsVisible)).Normalize(NormalizationForm.FormD).EnumerateRunes()
            .Where(letter => Rune.GetUnicodeCategory(letter) != UnicodeCategory.NonSpacingMark)
            .Select(letter => StandsAlone(letter) ? $" {letter} " : $"{Rune.ToLowerInvariant(letter)}")
    ).Split((char[]?)null, StringSplitOptions.RemoveEmptyEntries);

    static bool IsVisible(Rune letter) => letter.Value is '\t' or '\n' or '\r'
        || Rune.GetUnicodeCategory(letter) is not (UnicodeCategory.Control or UnicodeCategory.Format or UnicodeCategory.PrivateUse);

    /// <summary>Each punctuation mark is a word of its own, and so is each character in BERT's Chinese ranges.</summary>
    static bool StandsAlone(Rune letter) => Rune.IsPunctuation(letter) || letter.IsAscii && Rune.IsSymbol(letter)
        || letter.Value is >= 0x3400 and <= 0x4DBF or >= 0x4E00 and <= 0x9FFF or >= 0xF900 and <= 0xFAFF
            or >= 0x20000 and <= 0x2A6DF or >= 0x2A700 and <= 0x2B81F or >= 0x2B920 and <= 0x2CEAF or >= 0x2F800 and <= 0x2FA1F;

    /// <summary>The longest pieces that the vocabulary has. If they do not cover the word, all of it is unknown.</summary>
    List<string> Split(string word)
    {
        if (word.EnumerateRunes().Count() > LongestWord) return ["[UNK]"];
        List<string> found = [];
        for (int at = 0, end; at < word.Length; at = end)
        {
            var prefix = at > 0 ? "##" : "";
            end = word.Length;
            while (end > at && !vocabulary.ContainsKey(prefix + word[at..end])) end--;
            if (end == at) return ["[UNK]"];
            found.Add(prefix + word[at..end]);
        }
        return found;
    }
}
