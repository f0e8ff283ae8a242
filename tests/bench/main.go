// Command bench measures the proxy beside etcd and "etcd grpc-proxy", on fresh
// processes with default settings, and verifies every delivery. It needs Linux.
//
//	go run ./tests/bench -list
//	go run ./tests/bench -scenarios keys,fanout -json run.json
//	go run ./tests/bench -chart ratios.svg run1.json run2.json
//
// It exits with 1 if a trial of the proxy did not finish, or if any peer
// delivered wrongly. A missed target shows in the table only.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"log"
	"os"
	"os/signal"
	"runtime"
	"runtime/debug"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/dustin/go-humanize"
)

// settings are what the command line says about every trial.
type settings struct {
	Scale      float64       `json:"scale"`
	MemoryCap  byteSize      `json:"memory_cap"`
	TimeCap    time.Duration `json:"time_cap_ns"`
	NoFsync    bool          `json:"no_fsync"`
	Released   bool          `json:"released,omitempty"`
	ProfileDir string        `json:"profile_dir,omitempty"`
}

type byteSize uint64

func (b *byteSize) String() string { return humanize.IBytes(uint64(*b)) }

func (b *byteSize) Set(text string) error {
	n, err := humanize.ParseBytes(text)
	*b = byteSize(n)
	return err
}

func main() {
	log.SetFlags(0)
	if err := run(); err != nil {
		log.Fatalf("bench: %v", err)
	}
}

func run() error {
	s := settings{MemoryCap: 4 << 30}
	flag.Float64Var(&s.Scale, "scale", 1, "multiply every size by this")
	flag.Var(&s.MemoryCap, "memory-cap", "stop a server whose RSS passes this `size`")
	flag.DurationVar(&s.TimeCap, "time-cap", time.Minute, "stop a trial when one of its phases takes longer")
	flag.BoolVar(&s.NoFsync, "no-fsync", false, "run etcd without fsync, to take the disk out of the figures")
	flag.StringVar(&s.ProfileDir, "profile", "", "write the proxy's CPU, mutex and heap profiles to this `directory`; it disturbs the figures")
	names := flag.String("scenarios", "", "comma-separated `names` to run (default all)")
	peerNames := flag.String("peers", "", "comma-separated `names` among proxy, etcd, grpc-proxy and released (default all that a scenario has)")
	flag.BoolVar(&s.Released, "released", false, "run the last release in every scenario")
	jsonPath := flag.String("json", "", "write the results to this `file`")
	chartPath := flag.String("chart", "", "draw the ratios in this SVG `file`")
	list := flag.Bool("list", false, "list the scenarios")
	flag.Usage = func() {
		log.Print("usage: bench [flags] [saved.json...]\nGiven saved results, it shows or draws them and measures nothing.")
		flag.PrintDefaults()
	}
	flag.Parse()

	switch {
	case *list:
		for _, sc := range scenarios {
			fmt.Printf("%-20s %s\n", sc.name, sc.about)
		}
		return nil
	case flag.NArg() > 0:
		return showSaved(flag.Args(), *chartPath)
	case runtime.GOOS != "linux":
		return errors.New("measuring other processes needs Linux")
	case !(s.Scale > 0) || s.TimeCap <= 0:
		return errors.New("-scale and -time-cap must be above zero")
	}
	chosen, err := choose("scenario", *names, scenarios, func(sc scenario) string { return sc.name })
	if err != nil {
		return err
	}
	peers, err := choose("peer", *peerNames, allPeers, func(p peer) string { return string(p) })
	if err != nil {
		return err
	}

	// The load generator shares its cores with the servers.
	debug.SetGCPercent(400)
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	r := measureAll(ctx, s, chosen, peers)
	fmt.Print(r.table())

	err = r.fault()
	if *jsonPath != "" {
		err = errors.Join(err, r.save(*jsonPath))
	}
	if *chartPath != "" {
		err = errors.Join(err, writeChart(*chartPath, []report{r}))
	}
	return errors.Join(err, ctx.Err())
}

func measureAll(ctx context.Context, s settings, chosen []scenario, peers []peer) report {
	r := report{Started: time.Now().UTC(), Machine: describeMachine(), Settings: s}
	for _, sc := range chosen {
		res := newResult(sc)
		for _, p := range peers {
			if (slices.Contains(sc.peers, p) || p == released && s.Released) && ctx.Err() == nil {
				res.add(p, runTrial(ctx, s, sc, p))
			}
		}
		if len(res.Peers) > 0 {
			r.Results = append(r.Results, res)
		}
	}
	return r
}

func showSaved(paths []string, chartPath string) error {
	var reports []report
	for _, path := range paths {
		r, err := loadReport(path)
		if err != nil {
			return err
		}
		fmt.Print(r.table())
		reports = append(reports, r)
	}
	if chartPath == "" {
		return nil
	}
	return writeChart(chartPath, reports)
}

// choose returns the items that a comma-separated list names; all, if it is empty.
func choose[T any](kind, list string, all []T, nameOf func(T) string) ([]T, error) {
	if list == "" {
		return all, nil
	}
	known := make([]string, len(all))
	for i, item := range all {
		known[i] = nameOf(item)
	}
	var chosen []T
	for name := range strings.SplitSeq(list, ",") {
		i := slices.Index(known, strings.TrimSpace(name))
		if i < 0 {
			return nil, fmt.Errorf("no %s is called %q; there are %s", kind, name, strings.Join(known, ", "))
		}
		chosen = append(chosen, all[i])
	}
	return chosen, nil
}
