package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"net/http"
	"net/http/httptest"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

var (
	routedMedian = measure{Name: "put to routed, p50", Unit: inSeconds}
	routedTail   = measure{Name: "put to routed, p99", Unit: inSeconds, Target: upTo(0.010)}
	routedRate   = measure{Name: "requests", Unit: perSecond}
	routedRatio  = measure{Name: "requests, against static upstreams", Unit: inTimes, Target: &target{Plus: 0.95, AtLeast: true}}
)

var routingScenario = scenario{
	name:     "routing",
	about:    "a backend moves 1,000 times; then 16 clients use 3 backends, registered and static by turns",
	peers:    []peer{proxy},
	measures: []measure{routedMedian, routedTail, routedRate, routedRatio},
	run:      runRouting,
}

const (
	routingBackends = 3
	routingClients  = 16
)

// A routing is three sites of one Caddy, in front of the same backends. Each
// backend answers with its index.
type routing struct {
	*trial
	kv       pb.KVClient
	web      *http.Client
	backends []string
	// moving has one backend at a time. The other two sites have all of them.
	moving, registered, static string
}

func runRouting(t *trial) {
	r := &routing{
		trial: t, kv: pb.NewKVClient(t.dial(t.etcd.Addr)),
		web:    &http.Client{Transport: &http.Transport{MaxIdleConnsPerHost: routingClients}},
		moving: rig.Addr(t), registered: rig.Addr(t), static: rig.Addr(t),
	}
	t.Cleanup(r.web.CloseIdleConnections)
	for i := range routingBackends {
		server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { _, _ = fmt.Fprint(w, i) }))
		t.Cleanup(server.Close)
		r.backends = append(r.backends, server.Listener.Addr().String())
	}
	site := func(addr, upstreams string) string {
		return fmt.Sprintf("http://%s {\nreverse_proxy {\n%s\n}\n}\n", addr, upstreams)
	}
	t.serve(rig.ProxyOptions{Sites: site(r.moving, "dynamic etcd_registry /moving/") +
		site(r.registered, "dynamic etcd_registry /registered/") + site(r.static, "to "+strings.Join(r.backends, " "))})

	t.phase("register", func(ctx context.Context) error {
		for i := range r.backends {
			if err := r.register(ctx, fmt.Sprint("/registered/", i), i); err != nil {
				return err
			}
		}
		return r.moveTo(ctx, 0)
	})
	t.phase("move", r.measureMoves)
	t.phase("requests", r.measureRates)
}

func (r *routing) register(ctx context.Context, key string, backend int) error {
	_, err := r.kv.Put(ctx, &pb.PutRequest{Key: []byte(key), Value: []byte(r.backends[backend])})
	return err
}

var errNoBackend = errors.New("the site has no backend")

// ask returns the backend that answered a request to site.
func (r *routing) ask(ctx context.Context, site string) (backend int, err error) {
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, "http://"+site, nil)
	if err != nil {
		return 0, err
	}
	resp, err := r.web.Do(req)
	if err != nil {
		return 0, err
	}
	body, err := io.ReadAll(resp.Body)
	switch err = errors.Join(err, resp.Body.Close()); {
	case err != nil:
		return 0, err
	case resp.StatusCode == http.StatusServiceUnavailable:
		return 0, errNoBackend
	case resp.StatusCode != http.StatusOK:
		return 0, fmt.Errorf("a request was answered %s", resp.Status)
	}
	return strconv.Atoi(string(body))
}

// moveTo returns once a request has been answered by the moving site's new backend.
func (r *routing) moveTo(ctx context.Context, backend int) error {
	err := r.register(ctx, "/moving/only", backend)
	for got := -1; err == nil && got != backend; {
		if got, err = r.ask(ctx, r.moving); errors.Is(err, errNoBackend) && r.progress.Load() == 0 {
			got, err = -1, nil
		}
	}
	r.advance(1)
	return err
}

// measureMoves counts from before the put is sent, so the figures include etcd's
// commit and one whole request.
func (r *routing) measureMoves(ctx context.Context) error {
	lags := make([]float64, r.size(1000))
	for i := range lags {
		began := time.Now()
		if err := r.moveTo(ctx, (i+1)%routingBackends); err != nil {
			return err
		}
		lags[i] = time.Since(began).Seconds()
	}
	slices.Sort(lags)
	quantile := func(q float64) float64 { return lags[int(math.Ceil(q*float64(len(lags))))-1] }
	r.record(routedMedian, quantile(0.5))
	r.record(routedTail, quantile(0.99))
	return nil
}

// measureRates gives the sites turns in the order ABBA, so that a drift in the
// machine's speed falls on both alike. The first round only warms them up.
func (r *routing) measureRates(ctx context.Context) error {
	const turn = 100 * time.Millisecond
	order := []string{r.registered, r.static, r.static, r.registered}
	requests, seconds := map[string]float64{}, map[string]float64{}
	for round := range 1 + int(r.span(20*time.Second)/turn)/len(order) {
		for _, site := range order {
			began := time.Now()
			n, err := r.saturate(ctx, site, began.Add(turn))
			if err != nil {
				return err
			}
			if round > 0 {
				requests[site] += float64(n)
				seconds[site] += time.Since(began).Seconds()
			}
		}
	}
	rate := func(site string) float64 { return requests[site] / seconds[site] }
	r.record(routedRate, rate(r.registered))
	r.record(routedRatio, rate(r.registered)/rate(r.static))
	return nil
}

func (r *routing) saturate(ctx context.Context, site string, end time.Time) (int64, error) {
	var answered atomic.Int64
	err := inParallel(ctx, routingClients, routingClients, func(ctx context.Context, _ int) error {
		for time.Now().Before(end) {
			if _, err := r.ask(ctx, site); err != nil {
				return err
			}
			answered.Add(1)
			r.advance(1)
		}
		return nil
	})
	return answered.Load(), err
}
