// Print the embedding of a sentence, or of the standard input: Embed FOLDER [SENTENCE]
using System.Globalization;
using System.Text;

const int MostTokens = 512;

if (args.Length is not (1 or 2)) return Refuse("usage: Embed FOLDER [SENTENCE]");
var text = args.Length == 2 ? args[1] : new StreamReader(Console.OpenStandardInput(), Encoding.UTF8).ReadToEnd();
if (text.EnumerateRunes().Contains(Rune.ReplacementChar)) return Refuse("the sentence could not be decoded. Give it as UTF-8");
if (!Ascii.IsValid(text) && !WordPiece.CanDecompose)
    return Refuse("text that is not ASCII needs ICU. Install it, and turn .NET's invariant globalization off");
var ids = new WordPiece(File.ReadAllLines(Path.Combine(args[0], "vocab.txt"))).Encode(text);
if (ids.Length > MostTokens) return Refuse("the model takes at most 512 tokens");

using var model = new KilnModel(args[0], "minilm");
var hidden = model.Run(new Dictionary<string, Tensor>
{
    ["input_ids"] = new(ids, 1, ids.Length),
    ["attention_mask"] = new(ids.Select(_ => 1L).ToArray(), 1, ids.Length),
    ["token_type_ids"] = new(new long[ids.Length], 1, ids.Length),
})["last_hidden_state"];

// The mean over the tokens, scaled to length 1.
var values = (float[])hidden.Values;
var sums = new double[hidden.Shape[2]];
for (var n = 0; n < values.Length; n++) sums[n % sums.Length] += values[n];
var length = Math.Sqrt(sums.Sum(sum => sum * sum));
Console.WriteLine(string.Join(' ', sums.Select(sum => (sum / length).ToString("F6", CultureInfo.InvariantCulture))));
return 0;

static int Refuse(string why)
{
    Console.Error.WriteLine($"error: {why}");
    return 1;
}
