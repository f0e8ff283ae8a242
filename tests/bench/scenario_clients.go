package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"regexp"
	"slices"
	"time"

	"github.com/google/pprof/profile"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/metadata"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

// Two loads that are compared take turns, so that a drift in the machine's speed falls on both.
const turns = 4

func p99(times []time.Duration) float64 {
	slices.Sort(times)
	return times[len(times)*99/100].Seconds()
}

var (
	quietAlone   = measure{Name: "a quiet client's p99 alone", Unit: inSeconds}
	quietLimited = measure{Name: "beside a limited one, over that", Unit: inTimes, Target: upTo(2)}
	quietFree    = measure{Name: "beside one with no limit, over that", Unit: inTimes}
)

var noisyScenario = scenario{
	name:     "noisy",
	about:    "a quiet client puts 200 times a second, beside one that gets with 200 callers and a limit of 100 calls",
	peers:    []peer{proxy},
	tls:      true,
	tokens:   simpleTokens,
	measures: []measure{quietAlone, quietLimited, quietFree},
	run: func(t *trial) {
		t.serve(rig.ProxyOptions{Handler: "limit user:tenant {\ncalls 100\n}"})
		l := newLedger(workload{}, 3*turns*t.steadyPuts())
		quiet := &writer{trial: t, ledger: l, kv: pb.NewKVClient(t.dial(t.addr, as(t.logins.root)))}
		neighbours := map[string][]background{"alone": nil, "limited": {t.noise("tenant")}, "free": {t.noise("mirror")}}
		times := map[string][]time.Duration{}
		for range turns {
			for _, name := range []string{"alone", "limited", "free"} {
				t.phase(name, func(ctx context.Context) error {
					return alongside(ctx, func(ctx context.Context) error {
						for end := time.Now().Add(t.span(steadySpan)); time.Now().Before(end); {
							began := time.Now()
							if err := quiet.put(ctx, 0); err != nil {
								return err
							}
							times[name] = append(times[name], time.Since(began))
							time.Sleep(5*time.Millisecond - time.Since(began))
						}
						return nil
					}, neighbours[name]...)
				})
			}
		}
		t.exitIfStopped()
		t.record(quietAlone, p99(times["alone"]))
		t.record(quietLimited, p99(times["limited"])/p99(times["alone"]))
		t.record(quietFree, p99(times["free"])/p99(times["alone"]))
	},
}

// noise is a user that calls as fast as it can, and takes no notice of refusals.
func (t *trial) noise(user string) background {
	conn := t.dial(t.addr)
	login, err := pb.NewAuthClient(conn).Authenticate(t.ctx, &pb.AuthenticateRequest{Name: user, Password: password})
	if err != nil {
		t.Fatalf("logging in: %v", err)
	}
	key, _ := workload{}.rangeOf(0)
	return func(ctx context.Context, wanted func() bool) error {
		ctx, callers := metadata.AppendToOutgoingContext(ctx, "token", login.Token), t.size(200)
		return inParallel(ctx, callers, callers, func(ctx context.Context, _ int) error {
			for wanted() {
				_, err := pb.NewKVClient(conn).Range(ctx, &pb.RangeRequest{Key: key})
				if err != nil && !errors.Is(err, rpctypes.ErrGRPCRequestTooManyRequests) {
					return err
				}
				t.advance(1)
			}
			return nil
		})
	}
}

var (
	accountsPerPut = measure{Name: "CPU added to a put", Unit: inTimes, Target: upTo(0.05)}
	accountsPerGet = measure{Name: "CPU added to a get", Unit: inTimes, Target: upTo(0.05)}

	// accounting is the functions that a call passes only for its account, its heat and its timing.
	accounting = regexp.MustCompile(`/internal/account\.|/cluster\.\(\*stopwatch\)\.note$|/stage/count\.\(\*Stage\)\.nameOf$|/call\.(callerOf|walk)$|/pipeline\.stages\.func1$|\.publishClient$|/rpc\.Unmarshal$`)
)

var accountsScenario = scenario{
	name:     "accounts",
	about:    "the share of accounts in the CPU profile of forwarded calls, with a limit that is never reached",
	peers:    []peer{proxy},
	measures: []measure{accountsPerPut, accountsPerGet},
	run: func(t *trial) {
		c := t.newCallers(rig.ProxyOptions{Handler: "limit {\ncalls 1,000,000\nwrites 1,000,000\nread_rate 10GB\n}"})
		t.record(accountsPerPut, c.accountingShare("put", c.put))
		t.record(accountsPerGet, c.accountingShare("get", c.get))
	},
}

// accountingShare is the samples in accounting, over all others. A profile has only a hundred
// a second, so it takes several.
func (c *callers) accountingShare(name string, call func(context.Context, int) error) float64 {
	const profiles = 10
	t := c.trial
	var all, own float64
	for range profiles {
		profiled := make(chan []byte, 1)
		go func() {
			body, _ := fetchProfile(t.ctx, t.proxy.Admin, fmt.Sprintf("profile?seconds=%d", int(c.span.Seconds()))) // Parsing fails without it.
			profiled <- body
		}()
		c.saturate(name, call)
		p, err := profile.ParseData(<-profiled)
		if err != nil {
			t.Fatalf("the CPU profile, which cannot be taken beside that of -profile: %v", err)
		}
		all += samples(p)
		p.FilterSamplesByName(accounting, nil, nil, nil)
		own += samples(p)
	}
	return own / (all - own)
}

func samples(p *profile.Profile) (n float64) {
	for _, s := range p.Sample {
		n += float64(s.Value[0])
	}
	return n
}

var (
	unwatchedCPU     = measure{Name: "CPU a second, with nobody looking", Unit: inSeconds}
	lookingCPU       = measure{Name: "with a console and top, over that", Unit: inTimes, Target: upTo(1.05)}
	unwatchedRenewal = measure{Name: "a keep-alive's p99, with nobody looking", Unit: inSeconds}
	lookingRenewal   = measure{Name: "its p99 with them", Unit: inSeconds}
	slowestList      = measure{Name: "the slowest list of one client's watches or leases", Unit: inSeconds}
)

// consolePolls are what the console's views ask for, and how often. That is three pages open at once.
var consolePolls = map[string]time.Duration{
	"/api/overview": 2 * time.Second, "/api/members": 10 * time.Second, "/api/clients": 2 * time.Second, "/api/hot": 2 * time.Second,
	"/api/session": 500 * time.Millisecond,
}

var lookingScenario = scenario{
	name:     "looking",
	about:    "an open console and \"caddy etcd top\", beside 1,000,000 watches and 100,000 leases of 30 s",
	peers:    []peer{proxy},
	measures: []measure{unwatchedCPU, lookingCPU, unwatchedRenewal, lookingRenewal, slowestList},
	run: func(t *trial) {
		console := rig.Addr(t)
		t.serve(rig.ProxyOptions{Sites: "http://" + console + " {\nvars http.auth.user.id bench\netcd_console\n}"})
		t.phase("create", t.newFleet(newLedger(workload{}, 0), manyWatches(t.size(1_000_000))).create)
		period := t.span(10 * time.Second)
		h := t.startHolders(leaseLoad{leases: t.size(100_000), streams: t.size(1000), ttl: 30 * time.Second, period: period})
		t.longPhase("grant", 3, h.grant)

		onlookers := []background{t.top}
		for path, interval := range consolePolls {
			onlookers = append(onlookers, polling("http://"+console+path, interval))
		}
		cpu, times := map[bool]float64{}, map[bool][]time.Duration{}
		for turn := range 4 * turns {
			looking := turn%4 == 1 || turn%4 == 2
			name, loads := "unwatched", []background(nil)
			if looking {
				name, loads = "looking", onlookers
			}
			hold := func(ctx context.Context) error {
				// Starting the program "top" takes one of the cores, which is no cost of the proxy's.
				if err := sleep(ctx, time.Second); err != nil {
					return err
				}
				h.startTiming()
				return sleep(ctx, period)
			}
			c := t.phase(name, func(ctx context.Context) error { return alongside(ctx, hold, loads...) })
			cpu[looking] += c.cpu / c.wall / (2 * turns)
			times[looking] = append(times[looking], h.replyTimes()...)
		}
		t.exitIfStopped()
		t.record(unwatchedCPU, cpu[false])
		t.record(lookingCPU, cpu[true]/cpu[false])
		t.record(unwatchedRenewal, p99(times[false]))
		t.record(lookingRenewal, p99(times[true]))

		var slowest float64
		for _, path := range []string{"watches?client=ip:nobody", "watches?key=unwatched", "leases?client=ip:127.0.0.1"} {
			slowest = max(slowest, t.phase("list", func(context.Context) error { return fetch("http://" + console + "/api/" + path) }).wall)
		}
		t.record(slowestList, slowest)
	},
}

// top is a background that runs the command.
func (t *trial) top(ctx context.Context, wanted func() bool) error {
	running, stop := context.WithCancel(ctx)
	go func() {
		defer stop()
		_ = until(running, sampleInterval, func() bool { return !wanted() })
	}()
	defer stop()
	if err := t.proxy.Command(running, "top", "--interval", "2s").Run(); running.Err() == nil {
		return fmt.Errorf("top has ended: %w", err)
	}
	return nil
}

func polling(url string, interval time.Duration) background {
	return func(ctx context.Context, wanted func() bool) error {
		for wanted() {
			next := time.Now().Add(interval)
			if err := fetch(url); err != nil {
				return err
			}
			if err := until(ctx, sampleInterval, func() bool { return !wanted() || time.Now().After(next) }); err != nil {
				return err
			}
		}
		return nil
	}
}

func fetch(url string) error {
	resp, err := http.Get(url)
	if err != nil {
		return err
	}
	defer resp.Body.Close()
	if _, err := io.Copy(io.Discard, resp.Body); err != nil || resp.StatusCode == http.StatusOK {
		return err
	}
	return fmt.Errorf("%s: %s", url, resp.Status)
}
