import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import java.util.Locale;
import java.util.Map;
import java.util.regex.Pattern;

/** Print the embedding of a sentence: Embed FOLDER SENTENCE */
public class Embed {
    static final long UNKNOWN = 100, START = 101, END = 102;

    public static void main(String[] arguments) throws IOException {
        Path folder = Path.of(arguments[0]).toAbsolutePath();
        long[] ids = tokenize(arguments[1], Files.readAllLines(folder.resolve("vocab.txt")));
        long[] mask = new long[ids.length];
        Arrays.fill(mask, 1);

        KilnModel.Tensor hidden;
        try (var model = new KilnModel(folder, "minilm", 0)) {
            hidden = model.run(Map.of(
                    "input_ids", new KilnModel.Tensor(ids, 1, ids.length),
                    "attention_mask", new KilnModel.Tensor(mask, 1, ids.length),
                    "token_type_ids", new KilnModel.Tensor(new long[ids.length], 1, ids.length)))
                    .get("last_hidden_state");
        }

        // The mean over the tokens, scaled to length 1.
        float[] values = (float[]) hidden.values();
        double[] sums = new double[(int) hidden.shape()[2]];
        for (int n = 0; n < values.length; n++) sums[n % sums.length] += values[n];
        double length = Math.sqrt(Arrays.stream(sums).map(sum -> sum * sum).sum());
        for (double sum : sums) System.out.printf(Locale.ROOT, "%.6f ", sum / length);
        System.out.println();
    }

    /** WordPiece for ASCII text: each word becomes the longest pieces that the vocabulary has. */
    static long[] tokenize(String text, List<String> vocabulary) {
        List<Long> ids = new ArrayList<>(List.of(START));
        Pattern.compile("[a-z0-9]+|\\S").matcher(text.toLowerCase(Locale.ROOT)).results().forEach(match -> {
            String word = match.group();
            for (int at = 0, end; at < word.length(); at = end) {
                String prefix = at > 0 ? "##" : "";
                int id;
                end = word.length();
                while ((id = vocabulary.indexOf(prefix + word.substring(at, end))) < 0 && end > at + 1) end--;
                ids.add(id < 0 ? UNKNOWN : id);
            }
        });
        ids.add(END);
        return ids.stream().mapToLong(Long::longValue).toArray();
    }
}
