// Print the embedding of a sentence: Embed FOLDER SENTENCE
using System.Text.RegularExpressions;

const long Unknown = 100, Start = 101, End = 102;

var ids = Tokenize(args[1], File.ReadAllLines(Path.Combine(args[0], "vocab.txt")));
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
Console.WriteLine(string.Join(' ', sums.Select(sum => $"{sum / length:F6}")));

// WordPiece for ASCII text: each word becomes the longest pieces that the vocabulary has.
static long[] Tokenize(string text, string[] vocabulary)
{
    List<long> ids = [Start];
    foreach (var word in Regex.Matches(text.ToLowerInvariant(), @"[a-z0-9]+|\S").Select(match => match.Value))
    {
        for (int at = 0, end; at < word.Length; at = end)
        {
            var prefix = at > 0 ? "##" : "";
            int id;
            end = word.Length;
            while ((id = Array.IndexOf(vocabulary, prefix + word[at..end])) < 0 && end > at + 1) end--;
            ids.Add(id < 0 ? Unknown : id);
        }
    }
    return [.. ids, End];
}
