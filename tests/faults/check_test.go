package faults

import (
	"bytes"
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

// corrupt changes bytes in the file of a mirror that is running.
func (k keeper) corrupt(old, replacement string) {
	// A commit meanwhile could give the places that are found here to other rows.
	k.Freeze()
	defer k.Thaw()
	content, err := os.ReadFile(k.file("mirror.db"))
	require.NoError(k.t, err)
	require.Contains(k.t, string(content), old)
	file, err := os.OpenFile(k.file("mirror.db"), os.O_WRONLY, 0)
	require.NoError(k.t, err)
	defer file.Close()
	for at := 0; bytes.Contains(content[at:], []byte(old)); at++ {
		at += bytes.Index(content[at:], []byte(old))
		_, err := file.WriteAt([]byte(replacement), int64(at))
		require.NoError(k.t, err)
	}
}

func TestACorruptRowIsFoundAndCured(t *testing.T) {
	t.Parallel()
	for name, change := range map[string][2]string{
		"a value":        {"secret-current", "secret-currenT"},
		"an older value": {"secret-earlier", "secret-earlieR"},
		// A tombstone follows its revision, which ends in a t.
		"a deleted key": {"t\x0a\x07" + prefix + "gone", "t\x0a\x07" + prefix + "gonE"},
		"a key":         {prefix + "target", prefix + "tarGet"},
		"its encoding":  {"\x0esecret-current", "\x7fsecret-current"},
	} {
		for keys, cluster := range wholeAndPrefix {
			t.Run(name+"/"+keys, func(t *testing.T) {
				t.Parallel()
				etcd := rig.StartEtcd(t)
				direct := etcd.Client()
				// The row is beyond the first slice.
				for _, key := range strings.Split("abcdefgh", "") {
					rig.Put(t, direct, prefix+key, strings.Repeat("x", 400<<10))
				}
				from := rig.Put(t, direct, prefix+"target", "secret-earlier")
				rig.Put(t, direct, prefix+"target", "secret-current")
				rig.Put(t, direct, prefix+"gone", "")
				_, err := direct.Delete(rig.Bounded(t), prefix+"gone")
				require.NoError(t, err)
				// bbolt moves its last page at every commit. These keep the row off that page.
				for range 8 {
					rig.Put(t, direct, prefix+"padding", strings.Repeat("x", 8<<10))
				}
				k := startKeeper(t, etcd, cluster+"mirror_check 100ms\n")
				// The checks have been all the way round, and the head keeps moving.
				write(t, direct)
				rig.Eventually(t, "a round of checks", func() bool { return k.Metric("caddy_etcd_mirror_checks_total") > 5 })
				checkEvery := func(old, interval string) {
					k.Change(func(o *rig.ProxyOptions) {
						o.Cluster = strings.Replace(o.Cluster, "mirror_check "+old, "mirror_check "+interval, 1)
					})
				}
				checkEvery("100ms", "off")
				misled := follow(t, k.Addr)
				k.corrupt(change[0], change[1])
				if name == "a value" {
					got, err := rig.Client(t, k.Addr).Get(rig.Bounded(t), prefix+"target", clientv3.WithSerializable())
					require.NoError(t, err)
					require.Equal(t, change[1], string(got.Kvs[0].Value), "the test has not corrupted what is served")
				}

				checkEvery("off", "100ms")
				misled.requireCompacted()
				requireRelists(t, k.Proxy, direct)
				open(t.Context(), t, rig.Conn(t, k.Addr), wholePrefix(from)).read().requireAll(direct)
				checks := k.Metric("caddy_etcd_mirror_checks_total")
				rig.Eventually(t, "a round of checks", func() bool { return k.Metric("caddy_etcd_mirror_checks_total") > checks+10 })
				require.EqualValues(t, 1, k.Metric("caddy_etcd_mirror_differences_total"))
				require.Contains(t, k.Log(), "a check has found a difference")
				require.NotContains(t, k.Log(), "secret-")
			})
		}
	}
}
