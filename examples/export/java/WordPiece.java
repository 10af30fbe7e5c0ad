import java.text.Normalizer;
import java.util.ArrayList;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.regex.Pattern;

/** The tokenizer of uncased BERT models. */
final class WordPiece {
    private static final int LONGEST_WORD = 100;
    private static final Pattern SPECIAL = Pattern.compile("\\[(?:PAD|UNK|CLS|SEP|MASK)]");
    private static final Pattern BESIDE_SPECIAL = Pattern.compile("(?=" + SPECIAL + ")|(?<=" + SPECIAL + ")");
    private static final Pattern INVISIBLE = Pattern.compile("[\\p{Cc}\\p{Cf}\\p{Co}&&[^\t\n\r]]");
    // Each punctuation mark is a word of its own, and so is each character in BERT's Chinese ranges.
    private static final String ALONE = "\\p{Punct}\\p{P}\\x{3400}-\\x{4DBF}\\x{4E00}-\\x{9FFF}\\x{F900}-\\x{FAFF}"
            + "\\x{20000}-\\x{2A6DF}\\x{2A700}-\\x{2B81F}\\x{2B920}-\\x{2CEAF}\\x{2F800}-\\x{2FA1F}";
    private static final Pattern WORD = Pattern.compile("[" + ALONE + "]|[^" + ALONE + "\\p{IsWhite_Space}]+");

    private final Map<String, Long> vocabulary = new HashMap<>();

    WordPiece(List<String> pieces) {
        for (int id = 0; id < pieces.size(); id++) vocabulary.put(pieces.get(id), (long) id);
    }

    long[] encode(String text) {
        List<String> pieces = new ArrayList<>();
        for (String part : BESIDE_SPECIAL.split("[CLS]" + text + "[SEP]")) {
            if (SPECIAL.matcher(part).matches()) pieces.add(part);
            else WORD.matcher(normalize(part)).results().forEach(word -> pieces.addAll(split(word.group())));
        }
        return pieces.stream().mapToLong(vocabulary::get).toArray();
    }

    /** Drop accents and invisible characters, and lower each letter without regard to its neighbours. */
    private static String normalize(String text) {
        var plain = new StringBuilder();
        Normalizer.normalize(INVISIBLE.matcher(text).replaceAll(""), Normalizer.Form.NFD).codePoints()
                .filter(letter -> Character.getType(letter) != Character.NON_SPACING_MARK)
                .forEach(letter -> plain.appendCodePoint(Character.toLowerCase(letter)));
        return plain.toString();
    }

    /** The longest pieces that the vocabulary has. If they do not cover the word, all of it is unknown. */
    private List<String> split(String word) {
        if (word.codePointCount(0, word.length()) > LONGEST_WORD) return List.of("[UNK]");
        List<String> pieces = new ArrayList<>();
        for (int at = 0, end; at < word.length(); at = end) {
            String prefix = at > 0 ? "##" : "";
            end = word.length();
            while (end > at && !vocabulary.containsKey(prefix + word.substring(at, end))) end--;
            if (end == at) return List.of("[UNK]");
            pieces.add(prefix + word.substring(at, end));
        }
        return pieces;
    }
}
