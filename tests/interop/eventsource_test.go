//go:build interop

package interop

import (
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

func TestEventSourceResumesAfterARestartWithNothingLost(t *testing.T) {
	etcd, addr := rig.StartEtcd(t), rig.Addr(t)
	proxy := rig.StartProxy(t, rig.ProxyOptions{
		Endpoints: []string{etcd.Addr},
		Sites:     "http://" + addr + " {\nencode gzip\netcd_watch /live /config/ {\nheartbeat 100ms\n}\nrespond page\n}",
	})
	client := etcd.Client()
	rig.Put(t, client, "/config/a", "first")
	page := openPage(t, "http://"+addr)
	page.eval(t, `
		var seen = [], source = new EventSource("/live");
		for (const type of ["snapshot", "change", "message"]) {
			source.addEventListener(type, e => seen.push([type, parseInt(e.lastEventId), ...JSON.parse(e.data).items.map(i => i.value)].join(" ")));
		}`)
	want := []string{"snapshot 2 first"}
	change := func(value string) {
		want = append(want, fmt.Sprintf("change %d %s", rig.Put(t, client, "/config/a", value), value))
	}
	check := func() {
		t.Helper()
		rig.Eventually(t, "the page to see "+want[len(want)-1], func() bool {
			return page.eval(t, fmt.Sprint("seen.length >= ", len(want))) == "true"
		})
		require.Equal(t, strings.Join(want, "|"), page.eval(t, `seen.join("|")`))
	}
	check()
	change("forged\n\nid: 999\ndata: {}\r\r")
	check()

	for _, stop := range []func(){proxy.Kill, func() { require.NoError(t, proxy.Stop()) }} {
		change("in flight")
		rig.Put(t, client, "/other", "")
		stop()
		for i := range 5 {
			change(fmt.Sprint("while down ", i))
		}
		proxy.Restart()
		change("while seeding")
		check()
	}

	proxy.Kill()
	rig.Put(t, client, "/config/a", "compacted")
	rev := rig.Put(t, client, "/config/a", "last")
	_, err := client.Compact(t.Context(), rev)
	require.NoError(t, err)
	proxy.Restart()
	want = append(want, fmt.Sprintf("snapshot %d last", rev))
	check()
}
