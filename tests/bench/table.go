package main

import (
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"
	"unicode/utf8"

	"github.com/dustin/go-humanize"
)

// table renders the report as Markdown that also lines up in a terminal.
func (r report) table() string {
	header := []string{"scenario", "measure"}
	peers := slices.DeleteFunc(slices.Clone(allPeers), func(p peer) bool {
		return !slices.ContainsFunc(r.Results, func(res result) bool { return slices.Contains(res.Peers, p) })
	})
	for _, p := range peers {
		header = append(header, string(p))
	}
	lines := [][]string{append(header, "ratio", "target", "verdict")}
	var notes []string
	for _, res := range r.Results {
		label := res.Scenario
		for _, row := range res.Rows {
			line := []string{label, row.Name}
			for _, p := range peers {
				line = append(line, res.cell(row, p))
			}
			lines = append(lines, append(line, row.ratioText(), row.targetText(), string(row.verdict())))
			label = ""
		}
		for _, p := range res.Peers {
			if s, stopped := res.Stops[p]; stopped {
				notes = append(notes, fmt.Sprintf("- %s/%s %s: %s\n", res.Scenario, p, s.Kind, s.Reason))
			}
		}
	}
	text := "\n" + r.conditions() + "\n\n" + align(lines)
	if len(notes) > 0 {
		text += "\n" + strings.Join(notes, "") + "\nAt a cap, > marks a lower bound and ~ a figure for the part that was done.\n"
	}
	return text
}

// conditions names the machine, and whatever departs from a standard run.
func (r report) conditions() string {
	text := r.Machine
	if r.Settings.Scale != 1 {
		text += fmt.Sprintf("; scale %g, though the targets are for scale 1", r.Settings.Scale)
	}
	if r.Settings.NoFsync {
		text += "; no fsync"
	}
	if r.Settings.ProfileDir != "" {
		text += "; the proxy was being profiled"
	}
	return text
}

func (r result) cell(row row, p peer) string {
	f, measured := row.Figures[p]
	switch {
	case !measured:
		return string(r.Stops[p].Kind)
	case !f.Partial:
		return row.Unit.format(f.Value)
	case row.Grows:
		return "> " + row.Unit.format(f.Value)
	default:
		return "~ " + row.Unit.format(f.Value)
	}
}

func (r row) ratioText() string {
	ratio, ok := r.ratio()
	switch {
	case !ok:
		return ""
	case ratio.Partial:
		return "< " + round(ratio.Value)
	default:
		return round(ratio.Value)
	}
}

func (r row) targetText() string {
	t := r.Target
	if t == nil {
		return ""
	}
	var terms []string
	switch {
	case t.Peer == "":
	case t.Factor == 1:
		terms = append(terms, string(t.Peer))
	default:
		terms = append(terms, round(t.Factor)+" × "+string(t.Peer))
	}
	if t.Plus != 0 || t.Peer == "" {
		terms = append(terms, r.Unit.format(t.Plus))
	}
	if t.AtLeast {
		return "≥ " + strings.Join(terms, " + ")
	}
	return "≤ " + strings.Join(terms, " + ")
}

func align(lines [][]string) string {
	widths := make([]int, len(lines[0]))
	for _, line := range lines {
		for i, cell := range line {
			widths[i] = max(widths[i], utf8.RuneCountInString(cell))
		}
	}
	rule := make([]string, len(widths))
	for i, width := range widths {
		rule[i] = strings.Repeat("-", width)
	}
	var text []byte
	for _, line := range slices.Insert(lines, 1, rule) {
		for i, cell := range line {
			text = fmt.Appendf(text, "| %-*s ", widths[i], cell)
		}
		text = append(text, "|\n"...)
	}
	return string(text)
}

func (u unit) format(v float64) string {
	switch size := math.Abs(v); {
	case u == inBytes && size >= 1<<30:
		return round(v/(1<<30)) + " GiB"
	case u == inBytes && size >= 1<<20:
		return round(v/(1<<20)) + " MiB"
	case u == inBytes && size >= 10<<10:
		return round(v/(1<<10)) + " KiB"
	case u == inBytes:
		return round(v) + " B"
	case u == inSeconds && size >= 1:
		return round(v) + " s"
	case u == inSeconds && size >= 1e-3:
		return round(v*1e3) + " ms"
	case u == inSeconds:
		return round(v*1e6) + " µs"
	case u == perSecond:
		return round(v) + "/s"
	case u == inTimes:
		return round(v) + " ×"
	default:
		return round(v)
	}
}

// round keeps three significant digits, and all before the point.
func round(v float64) string {
	if math.Abs(v) >= 100 {
		return humanize.Comma(int64(math.Round(v)))
	}
	return strconv.FormatFloat(v, 'g', 3, 64)
}
