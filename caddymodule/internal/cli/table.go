package cli

import (
	"cmp"
	"strconv"
	"strings"
	"text/tabwriter"
)

// align lines up the cells of a text, which have tabs between them.
func align(text string) string {
	var aligned strings.Builder
	w := tabwriter.NewWriter(&aligned, 0, 0, 2, ' ', 0)
	_, _ = w.Write([]byte(text)) // A Builder cannot fail.
	_ = w.Flush()
	return aligned.String()
}

// tableOf has a line for each row. The header and the lines have tabs between their cells.
func tableOf[T any](header string, rows []T, truncated bool, line func(T) string) string {
	lines := []string{header}
	for _, row := range rows {
		lines = append(lines, line(row))
	}
	if truncated {
		lines = append(lines, "\nThe list is cut; --limit shows more.")
	}
	return align(strings.Join(lines, "\n") + "\n")
}

// cell lists somebody else's texts, or has a dash for none.
func cell[Text ~string](texts ...Text) string {
	shown := make([]string, len(texts))
	for i, text := range texts {
		shown[i] = printable(string(text))
	}
	return cmp.Or(strings.Join(shown, ","), "-")
}

// printable keeps somebody else's text from steering the terminal.
func printable(s string) string {
	if strings.ContainsFunc(s, func(r rune) bool { return !strconv.IsPrint(r) }) {
		return strconv.Quote(s)
	}
	return s
}
