package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"time"
)

// A report is one run of the benchmark. It holds all that the table and the
// chart need, so that a saved one outlives changes to the scenarios.
type report struct {
	Started  time.Time `json:"started"`
	Machine  string    `json:"machine"`
	Settings settings  `json:"settings"`
	Results  []result  `json:"results"`
}

// A result is one scenario's part of a report.
type result struct {
	Scenario string `json:"scenario"`
	About    string `json:"about"`
	// Peers are those that were run.
	Peers []peer        `json:"peers"`
	Stops map[peer]stop `json:"stops,omitempty"`
	Rows  []row         `json:"rows"`
}

// A row is one measure, side by side.
type row struct {
	measure
	Figures map[peer]figure `json:"figures"`
}

type figure struct {
	Value float64 `json:"value"`
	// Partial says that a cap ended the phase that was being measured, or that
	// the scenario gave up waiting.
	Partial bool `json:"partial,omitempty"`
}

// A stop is why a trial did not finish.
type stop struct {
	Kind   stopKind `json:"kind"`
	Reason string   `json:"reason"`
}

type stopKind string

const (
	stopCapped stopKind = "stopped"
	stopFailed stopKind = "failed"
	stopWrong  stopKind = "WRONG"
)

// An outcome is what one trial leaves. Its stop is nil if it finished.
type outcome struct {
	figures map[string]figure
	stop    *stop
}

func newResult(sc scenario) result {
	r := result{Scenario: sc.name, About: sc.about, Stops: map[peer]stop{}}
	for _, m := range sc.measures {
		r.Rows = append(r.Rows, row{m, map[peer]figure{}})
	}
	return r
}

func (r *result) add(p peer, out outcome) {
	r.Peers = append(r.Peers, p)
	if out.stop != nil {
		r.Stops[p] = *out.stop
	}
	for _, row := range r.Rows {
		if f, ok := out.figures[row.Name]; ok {
			row.Figures[p] = f
		}
	}
}

// ratio returns the proxy's figure over that of the target's peer, which is
// partial if the peer's is. There is none unless the proxy finished the phase,
// and the peer's figure is whole or a lower bound.
func (r row) ratio() (f figure, ok bool) {
	if r.Target == nil {
		return figure{}, false
	}
	ours, measured := r.Figures[proxy]
	theirs := r.Figures[r.Target.Peer]
	if !measured || ours.Partial || theirs.Value <= 0 || (theirs.Partial && !r.Grows) {
		return figure{}, false
	}
	return figure{Value: ours.Value / theirs.Value, Partial: theirs.Partial}, true
}

type verdict string

const (
	noTarget verdict = ""
	holds    verdict = "holds"
	missed   verdict = "MISSED"
	unknown  verdict = "unknown"
)

// verdict claims only what the figures prove: against a peer that was capped, a
// target can hold but cannot be missed. A lower bound of the proxy's own can miss
// a fixed limit, but cannot keep it.
func (r row) verdict() verdict {
	if r.Target == nil {
		return noTarget
	}
	ours, measured := r.Figures[proxy]
	if ours.Partial && r.Grows && r.Target.Peer == "" && !r.Target.AtLeast && ours.Value > r.Target.Plus {
		return missed
	}
	_, hasRatio := r.ratio()
	if !measured || ours.Partial || (r.Target.Peer != "" && !hasRatio) {
		return unknown
	}
	theirs := r.Figures[r.Target.Peer]
	limit := r.Target.limit(theirs.Value)
	switch {
	case r.Target.AtLeast && ours.Value < limit:
		return missed
	case r.Target.AtLeast && !theirs.Partial, !r.Target.AtLeast && ours.Value <= limit:
		return holds
	case theirs.Partial:
		return unknown
	default:
		return missed
	}
}

// fault returns what makes the run a failure.
func (r report) fault() error {
	var errs []error
	for _, res := range r.Results {
		for _, p := range res.Peers {
			if s, stopped := res.Stops[p]; stopped && (p == proxy || s.Kind == stopWrong) {
				errs = append(errs, fmt.Errorf("%s/%s: %s", res.Scenario, p, s.Reason))
			}
		}
	}
	return errors.Join(errs...)
}

func (r report) save(path string) error {
	text, err := json.MarshalIndent(r, "", "\t")
	if err != nil {
		return err
	}
	return os.WriteFile(path, append(text, '\n'), 0o644)
}

func loadReport(path string) (report, error) {
	text, err := os.ReadFile(path)
	if err != nil {
		return report{}, err
	}
	var r report
	if err := json.Unmarshal(text, &r); err != nil {
		return report{}, fmt.Errorf("%s: %w", path, err)
	}
	return r, nil
}
