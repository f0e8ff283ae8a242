package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

var (
	mintFirst  = measure{Name: "a mint, in the first thousand", Unit: inSeconds}
	mintLast   = measure{Name: "a mint, in the last thousand", Unit: inSeconds}
	mintGrowth = measure{Name: "the last thousand against the first", Unit: inTimes, Target: upTo(1.25)}
)

var mintScenario = scenario{
	name:     "mint",
	about:    "one client mints 8,000 discovery tokens, one after another",
	peers:    []peer{proxy},
	measures: []measure{mintFirst, mintLast, mintGrowth},
	run:      runMint,
}

func runMint(t *trial) {
	site, web, batch := "http://"+rig.Addr(t), &http.Client{Transport: &http.Transport{}}, t.size(1000)
	t.Cleanup(web.CloseIdleConnections)
	t.serve(rig.ProxyOptions{Sites: site + " {\netcd_discovery {\nmax_tokens_per_minute 1000000\nmax_requests_per_minute 1000000\n}\n}\n"})
	minted := map[string]bool{}
	mint := func(ctx context.Context, _ int) error {
		req, err := http.NewRequestWithContext(ctx, http.MethodPost, site+"/new", nil)
		if err != nil {
			return err
		}
		resp, err := web.Do(req)
		if err != nil {
			return err
		}
		url, err := io.ReadAll(resp.Body)
		if err := errors.Join(err, resp.Body.Close()); err != nil {
			return err
		}
		if resp.StatusCode != http.StatusOK || minted[string(url)] {
			return fmt.Errorf("a mint gave no new token: %s: %s", resp.Status, url)
		}
		minted[string(url)] = true
		t.advance(1)
		return nil
	}
	timeEach := func(name string, n int) float64 {
		return t.phase(name, func(ctx context.Context) error { return inParallel(ctx, n, 1, mint) }).wall / float64(n)
	}
	first := timeEach("first", batch)
	t.record(mintFirst, first)
	timeEach("between", 6*batch)
	last := timeEach("last", batch)
	t.record(mintLast, last)
	t.record(mintGrowth, last/first)
}
