import java.io.IOException;
import java.nio.charset.StandardCharsets;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.Arrays;
import java.util.Locale;
import java.util.Map;

/** Print the embedding of a sentence, or of the standard input: Embed FOLDER [SENTENCE] */
public class Embed {
    static final int MOST_TOKENS = 512;

    public static void main(String[] arguments) throws IOException {
        if (arguments.length < 1 || arguments.length > 2) refuse("usage: Embed FOLDER [SENTENCE]");
        Path folder = Path.of(arguments[0]).toAbsolutePath();
        var tokenizer = new WordPiece(Files.readAllLines(folder.resolve("vocab.txt")));
        long[] ids = tokenizer.encode(sentence(arguments));
        if (ids.length > MOST_TOKENS) refuse("the model takes at most 512 tokens");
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

    /** Java decodes arguments as the locale says. What it cannot becomes U+FFFD, or ? on Windows. */
    static String sentence(String[] arguments) throws IOException {
        boolean isArgument = arguments.length == 2;
        String text = isArgument ? arguments[1] : new String(System.in.readAllBytes(), StandardCharsets.UTF_8);
        boolean isCodePage = System.getProperty("os.name").startsWith("Windows")
                && !System.getProperty("native.encoding").equals("UTF-8");
        if (text.contains("\uFFFD") || isArgument && isCodePage && text.contains("?")) {
            refuse("the sentence could not be decoded. Give it on the standard input, as UTF-8");
        }
        return text;
    }

    static void refuse(String why) {
        System.err.println("error: " + why);
        System.exit(1);
    }
}
