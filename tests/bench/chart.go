package main

import (
	"errors"
	"fmt"
	"html"
	"math"
	"os"
	"slices"
)

// The chart's geometry, in pixels.
const (
	// minPlotLeft leaves the chart wide enough for its legend.
	minPlotLeft = 430
	plotWidth   = 430
	valueWidth  = 100
	plotTop     = 76
	// letterWidth is a generous mean for a bar's label.
	letterWidth = 6.5
	// tickWidth is the room that a number on the axis needs.
	tickWidth = 44
	barPitch  = 26
	barHeight = 14
)

// A bar is one row of the table over all runs. It shows how many times better
// the proxy did, so that further right is better for costs and rates alike.
type bar struct {
	label string
	// runs is in ascending order of gain.
	runs []barRun
}

type barRun struct {
	gain, goal float64
	// atLeast says that the peer was capped, so the true gain is higher.
	atLeast bool
	verdict verdict
}

// median takes the worse of two middle runs.
func (b bar) median() barRun { return b.runs[(len(b.runs)-1)/2] }

func collectBars(reports []report) []bar {
	var bars []bar
	for _, r := range reports {
		for _, res := range r.Results {
			for _, row := range res.Rows {
				run, ok := row.barRun()
				if !ok {
					continue
				}
				label := fmt.Sprintf("%s: %s, against %s", res.Scenario, row.Name, row.Target.Peer)
				i := slices.IndexFunc(bars, func(b bar) bool { return b.label == label })
				if i < 0 {
					i, bars = len(bars), append(bars, bar{label: label})
				}
				at := 0
				for at < len(bars[i].runs) && bars[i].runs[at].gain < run.gain {
					at++
				}
				bars[i].runs = slices.Insert(bars[i].runs, at, run)
			}
		}
	}
	return bars
}

func (r row) barRun() (barRun, bool) {
	ratio, ok := r.ratio()
	// Where more is better, a peer that was capped might have caught up, so no gain is shown.
	if !ok || ratio.Value <= 0 || (ratio.Partial && r.Target.AtLeast) {
		return barRun{}, false
	}
	theirs := r.Figures[r.Target.Peer].Value
	run := barRun{gain: ratio.Value, goal: r.Target.limit(theirs) / theirs, atLeast: ratio.Partial, verdict: r.verdict()}
	if !r.Target.AtLeast {
		run.gain, run.goal = 1/run.gain, 1/run.goal
	}
	return run, true
}

// A canvas is an SVG with a logarithmic axis from 2^low to 2^high.
type canvas struct {
	svg       []byte
	low, high float64
	// left is where the labels end and the plot begins.
	left float64
}

func (c *canvas) x(gain float64) float64 {
	return c.left + (math.Log2(gain)-c.low)/(c.high-c.low)*plotWidth
}

func (c *canvas) line(x1, y1, x2, y2 float64, colour string, width int) {
	c.svg = fmt.Appendf(c.svg, `<path d="M%.1f %.1fL%.1f %.1f" stroke="%s" stroke-width="%d"/>`+"\n", x1, y1, x2, y2, colour, width)
}

func (c *canvas) text(x, y float64, anchor string, size int, text string) {
	c.svg = fmt.Appendf(c.svg, `<text x="%.1f" y="%.1f" text-anchor="%s" font-size="%d">%s</text>`+"\n", x, y, anchor, size, html.EscapeString(text))
}

var barColours = map[verdict]string{holds: "#5aa9d6", missed: "#e8873a", unknown: "#b5b5b5"}

func (c *canvas) bar(y float64, b bar) {
	run := b.median()
	c.text(c.left-12, y+4, "end", 12, b.label)
	c.line(c.x(1), y, c.x(run.gain), y, barColours[run.verdict], barHeight)
	c.line(c.x(b.runs[0].gain), y, c.x(b.runs[len(b.runs)-1].gain), y, "#333", 1)
	c.line(c.x(run.goal), y-barHeight*0.75, c.x(run.goal), y+barHeight*0.75, "#000", 2)
	value := inTimes.format(run.gain)
	if run.atLeast {
		value = "> " + value
	}
	c.text(c.left+plotWidth+12, y+4, "start", 12, value)
}

func writeChart(path string, reports []report) error {
	bars := collectBars(reports)
	if len(bars) == 0 {
		return errors.New("no ratio to draw: that takes figures for both the proxy and a target's peer")
	}
	c := canvas{low: -1, high: 1, left: minPlotLeft}
	for _, b := range bars {
		c.left = max(c.left, 16+letterWidth*float64(len(b.label)))
		for _, run := range b.runs {
			c.low = min(c.low, math.Floor(math.Log2(min(run.gain, run.goal))))
			c.high = max(c.high, math.Ceil(math.Log2(max(run.gain, run.goal))))
		}
	}
	var conditions []string
	for _, r := range reports {
		if !slices.Contains(conditions, r.conditions()) {
			conditions = append(conditions, r.conditions())
		}
	}

	bottom := float64(plotTop + len(bars)*barPitch)
	c.svg = fmt.Appendf(nil, `<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 %.0f %.0f" font-family="sans-serif" fill="#222">`+"\n"+
		`<rect width="100%%" height="100%%" fill="#fff"/>`+"\n", c.left+plotWidth+valueWidth, bottom+44+16*float64(len(conditions)))
	c.text(16, 28, "start", 16, "How many times better the proxy does than its peer (log scale)")
	legend := "The black mark is the target. Blue: it holds. Orange: it is missed. Grey: unknown, as the peer was stopped at a cap."
	if len(reports) > 1 {
		legend += " Median and range of the runs."
	}
	c.text(16, 50, "start", 12, legend)
	step := math.Ceil((c.high - c.low) * tickWidth / plotWidth)
	for power := math.Ceil(c.low/step) * step; power <= c.high; power += step {
		gain, colour := math.Exp2(power), "#e3e3e3"
		label := round(gain)
		if power < 0 {
			label = "1/" + round(1/gain)
		} else if power == 0 {
			colour = "#777"
		}
		c.line(c.x(gain), plotTop-6, c.x(gain), bottom, colour, 1)
		c.text(c.x(gain), bottom+16, "middle", 11, label)
	}
	for i, b := range bars {
		c.bar(plotTop+(float64(i)+0.5)*barPitch, b)
	}
	for i, text := range conditions {
		c.text(16, bottom+44+16*float64(i), "start", 11, text)
	}
	return os.WriteFile(path, append(c.svg, "</svg>\n"...), 0o644)
}
