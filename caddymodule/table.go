package caddymodule

import (
	"cmp"
	"fmt"
	"io"
	"maps"
	"slices"
	"strconv"
	"strings"
	"text/tabwriter"

	"github.com/dustin/go-humanize"
)

func (r statusReport) print(out io.Writer) error {
	var summary, members, faults strings.Builder
	for _, name := range slices.Sorted(maps.Keys(r.Clusters)) {
		s := r.Clusters[name]
		fmt.Fprintf(&summary, "%s\t%t\t%s\t%d\t%d\t%d\t%d\t%d\t%d\t%d\t%t\t%s\n", name, s.Ready, s.Role,
			s.Revision, s.UpstreamRevision-s.Revision, s.CompactRevision, s.Watches, s.CatchingUp, s.Streams, s.Leases, s.Auth, cell(s.Alarms...))
		if s.MirrorPrefix != "" {
			fmt.Fprintf(&faults, "\n%s mirrors only the keys under %s\n", name, cell(s.MirrorPrefix))
		}
		if s.CompactRevision < s.UpstreamCompactRevision {
			fmt.Fprintf(&faults, "\n%s serves watches from revision %d, and etcd from %d\n", name, max(1, s.CompactRevision), s.UpstreamCompactRevision)
		}
		if !s.Ready {
			fmt.Fprintf(&faults, "\n%s is not ready: %s\n", name, printable(s.Reason))
		}
		if s.MemberRefused != "" {
			fmt.Fprintf(&faults, "\n%s's own member is refused: %s\n", name, printable(s.MemberRefused))
		}
		for _, m := range s.Members {
			size := "-"
			if m.DBSize > 0 {
				size = fmt.Sprintf("%s (%d%% used)", humanize.IBytes(uint64(m.DBSize)), 100*m.DBSizeInUse/m.DBSize)
			}
			fmt.Fprintf(&members, "%s\t%s\t%s\t%s\t%t\t%t\t%t\t%t\t%s\t%s\t%s\n", name, cell(m.Name), m.ID, cell(m.ClientURLs...),
				m.Learner, m.Current, m.Healthy, m.Leader, cell(m.Version), size, cell(m.Alarms...))
			if m.Reason != "" {
				fmt.Fprintf(&faults, "\nmember %s of %s is not healthy: %s\n", printable(cmp.Or(m.Name, m.ID)), name, printable(m.Reason))
			}
		}
	}
	table := tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)
	_, _ = fmt.Fprint(table,
		"CLUSTER\tREADY\tROLE\tREVISION\tLAG\tCOMPACTED\tWATCHES\tCATCHING UP\tSTREAMS\tLEASES\tAUTH\tALARMS\n", summary.String(),
		"\nCLUSTER\tMEMBER\tID\tCLIENT URLS\tLEARNER\tIN USE\tHEALTHY\tLEADER\tVERSION\tDB SIZE\tALARMS\n", members.String(), faults.String())
	return table.Flush()
}

// writeTable prints a line for each row. The header and the lines have tabs between their cells.
func writeTable[T any](out io.Writer, header string, rows []T, truncated bool, line func(T) string) error {
	table := tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)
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
