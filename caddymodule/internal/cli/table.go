package cli

import (
	"cmp"
	"fmt"
	"io"
	"strconv"
	"strings"
	"text/tabwriter"
)

func newTable(out io.Writer) *tabwriter.Writer { return tabwriter.NewWriter(out, 0, 0, 2, ' ', 0) }

// writeTable prints a line for each row. The header and the lines have tabs between their cells.
func writeTable[T any](out io.Writer, header string, rows []T, truncated bool, line func(T) string) error {
	table := newTable(out)
	_, _ = fmt.Fprintln(table, header)
	for _, row := range rows {
		_, _ = fmt.Fprintln(table, line(row))
	}
	if truncated {
		_, _ = fmt.Fprintln(table, "\nThe list is cut; --limit shows more.")
	}
	return table.Flush()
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
