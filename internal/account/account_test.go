package account

import (
	"context"
	"fmt"
	"math/rand/v2"
	"runtime"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"

	"github.com/caddyetcd/caddy-etcd/internal/rpc"
	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

func entrance(t testing.TB, rules ...Rule) Entrance {
	compiled, err := NewRules(rules)
	require.NoError(t, err)
	compiled.Scope = new(Scope)
	by := Entrance{Policy: new(Policy)}
	by.Policy.Store(compiled)
	return by
}

// call makes one that is admitted or refused, and ends.
func call(b *Book, name Name, by Entrance) (holdBack time.Duration, ok bool) {
	c := b.Open(new(rpc.Stream), name, by, 0)
	defer c.Close()
	return c.Admit(false, func() bool { return false })
}

func heapInUse() int64 {
	runtime.GC()
	var stats runtime.MemStats
	runtime.ReadMemStats(&stats)
	return int64(stats.HeapAlloc)
}

func TestAMillionNamesLeaveMemoryBoundedAndPushOutNobodyWhoIsLimited(t *testing.T) {
	rig.Slow(t)
	for _, refused := range []bool{false, true} {
		b, by := new(Book), entrance(t, Rule{Limit: Limit{Calls: 1, ReadRate: 1}})
		debtor := b.Open(new(rpc.Stream), "user:debtor", by, 0)
		debtor.allowance.replies = bucket{used: 1e6, at: now()}
		debtor.Close()
		connected := by
		connected.Connection = new(Connection)
		call(b, "user:connected", connected)

		before := heapInUse()
		for i := range 1_000_000 {
			name := NameOf(IP, fmt.Sprint(i))
			if call(b, name, by); refused {
				call(b, name, by)
			}
		}
		require.LessOrEqual(t, b.Totals().Accounts, int64(2*maxIdle+1))
		require.Less(t, heapInUse()-before, int64(64<<20))
		_, ok := call(b, "user:debtor", by)
		require.False(t, ok)
		require.EqualValues(t, 1, b.find("user:connected").counts.Calls)
	}
}

func TestAnAccountThatWasRefusedIsKeptForAMinute(t *testing.T) {
	b, by := new(Book), entrance(t, Rule{Clients: []string{"user:noisy"}, Limit: Limit{Calls: 1}})
	for ok := true; ok; {
		_, ok = call(b, "user:noisy", by)
	}
	flood := func() {
		for i := range maxIdle + 1 {
			call(b, NameOf(IP, fmt.Sprint(rand.Int(), i)), by)
		}
	}
	flood()
	require.NotNil(t, b.find("user:noisy"))
	b.find("user:noisy").refusals.at -= instant(restraintMemory)
	flood()
	require.Nil(t, b.find("user:noisy"))
}

func TestABucketNeverGivesMoreThanItsRateAndABurst(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 1))
	for range 100 {
		rate, b, at, given := 1+random.Int64N(500), bucket{}, instant(0), 0.0
		for range 2000 {
			if at += instant(random.Int64N(int64(time.Second) / rate / 2)); b.has(1, at, rate) {
				b.used, given = b.used+1, given+1
			}
		}
		require.InDelta(t, float64(rate)*(1+time.Duration(at).Seconds())-1, given, 1.5)
	}
}

func TestRefusalsAreQuickUntilTheyAreMany(t *testing.T) {
	a, at := new(Book).hold("ip:a"), now()
	var waits []time.Duration
	for range 1000 {
		waits = append(waits, a.refuse(OverCalls, at))
	}
	require.Zero(t, waits[refusalRate-1])
	require.Positive(t, waits[refusalRate])
	require.True(t, slices.IsSorted(waits))
	require.Equal(t, maxHoldBack, waits[999])
	require.Zero(t, a.refuse(OverCalls, at+instant(time.Second)))
}

func TestHandlersHaveAllowancesOfTheirOwn(t *testing.T) {
	b, limit := new(Book), Rule{Limit: Limit{Watches: 1}}
	one, other := entrance(t, limit), entrance(t, limit)
	add := func(by Entrance) string { return b.Open(new(rpc.Stream), "ip:a", by, Lasting).AddWatch() }
	require.Empty(t, add(one))
	require.Empty(t, add(other))
	require.NotEmpty(t, add(one))
	for range 100 {
		call(b, "ip:a", entrance(t))
	}
	require.Len(t, b.find("ip:a").allowances, 3, "those of handlers that have gone are dropped")
}

func TestAConnectionCountsForItsLastFewClients(t *testing.T) {
	b, by := new(Book), entrance(t)
	by.Connection = new(Connection)
	connections := func() (n int64) {
		for s := range b.Statements() {
			n += s.Connections
		}
		return n
	}
	for i := range 20 {
		call(b, NameOf(User, fmt.Sprint(i/2)), by)
	}
	require.EqualValues(t, maxSharers, connections())
	by.Connection.Close()
	call(b, "user:late", by)
	require.Zero(t, connections())
	require.Equal(t, 11, b.idle.Len())
}

func TestDisconnectsThatOverlapEndEveryStreamOnce(t *testing.T) {
	b, by := new(Book), entrance(t)
	var opened, ended sync.WaitGroup
	server := rpc.Local{Handler: func(s *rpc.Stream) error {
		defer ended.Done()
		b.Open(s, "ip:a", by, Lasting)
		opened.Done()
		<-s.Context().Done()
		return context.Cause(s.Context())
	}}
	const streams = 2000
	opened.Add(streams)
	ended.Add(streams)
	for range streams {
		_, err := server.NewStream(t.Context(), new(grpc.StreamDesc), "")
		require.NoError(t, err)
	}
	opened.Wait()
	counts := make(chan int)
	for range 4 {
		go func() { n, _ := b.Disconnect("ip:a"); counts <- n }()
	}
	require.Equal(t, streams, <-counts+<-counts+<-counts+<-counts)
	ended.Wait()
}

func TestRulesPreferAFullNameThenTheFirstPattern(t *testing.T) {
	rules := entrance(t,
		Rule{Limit: Limit{Calls: 1}},
		Rule{Clients: []string{"user:team-*", "ip:10.0.0.0/8", "*:odd"}, Limit: Limit{Calls: 2}},
		Rule{Clients: []string{"user:*", "user:team-a", "ip:[2001:DB8:0::1]", "ip:local"}, Limit: Limit{Calls: 3}},
	).Policy.Load()
	for name, calls := range map[Name]int64{
		"cert:team-a": 1, "ip:11.0.0.1": 1, "cert:10.0.0.1": 1, "user:team-b": 2, "ip:10.1.2.3": 2, "cert:odd": 2,
		"user:team-a": 3, "user:x": 3, "ip:2001:db8::1": 3, "ip:local": 3,
	} {
		require.Equal(t, calls, rules.limitOf(name).Calls, name)
	}
}

func FuzzRules(f *testing.F) {
	for _, seed := range []string{"user:a*", "ip:10.0.0.0/8", "ip:::1", "*", "cert:\xff", "user:" + strings.Repeat("é", 200)} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, client string) {
		rules, err := NewRules([]Rule{{Clients: []string{client}, Limit: Limit{Calls: 1}}})
		if who, isUser := strings.CutPrefix(client, User); err == nil && isUser && !strings.Contains(who, "*") {
			require.EqualValues(t, 1, rules.limitOf(NameOf(User, who)).Calls)
		}
	})
}

func TestLongNamesAreCutAndStayApart(t *testing.T) {
	long := strings.Repeat("x", 10_000)
	require.Len(t, NameOf(Cert, long+"a"), maxName)
	require.NotEqual(t, NameOf(Cert, long+"a"), NameOf(Cert, long+"b"))
}

func TestALoginThatIsInUseOutlastsAFlood(t *testing.T) {
	var l Logins
	l.Add("used", "user:a")
	l.Add("unused", "user:b")
	for i := range 2*maxLogins + 1 {
		if l.Add(fmt.Sprint(i), "user:c"); i%(maxLogins/2) == 0 {
			l.Find("used")
		}
	}
	user, _ := l.Find("used")
	require.EqualValues(t, "user:a", user)
	_, known := l.Find("unused")
	require.False(t, known)
}

func TestHotKeysShowAmongAMillionColdOnes(t *testing.T) {
	h := new(Heat)
	for i := range 1_000_000 {
		h.Note(fmt.Append(nil, "cold", i), false, "ip:many")
		if i%100 == 0 {
			h.Note([]byte("hot"), true, "ip:one")
			h.Note([]byte("shared"), false, NameOf(IP, fmt.Sprint(i%300)))
		}
	}
	keys := h.Keys()
	require.LessOrEqual(t, len(keys), heatSets*heatWays)
	slices.SortFunc(keys, func(a, b HotKey) int { return int(b.Reads + b.Writes - a.Reads - a.Writes) })
	slices.SortFunc(keys[:2], func(a, b HotKey) int { return strings.Compare(a.Key, b.Key) })
	require.Equal(t, []string{"hot", "ip:one", "shared", ""}, []string{keys[0].Key, string(keys[0].Client), keys[1].Key, string(keys[1].Client)})
	require.InDelta(t, 9500, keys[0].Writes, 500)
}

func TestRecentCountsAreForgottenAfterTwoPeriods(t *testing.T) {
	var r recent
	r.add(0)
	r.add(instant(period))
	require.EqualValues(t, 2, r.count(instant(2*period-1)))
	require.EqualValues(t, 1, r.count(instant(2*period)))
	require.Zero(t, r.count(instant(3*period)))
}

func BenchmarkCall(b *testing.B) {
	book, by, key := new(Book), entrance(b, Rule{Limit: Limit{Calls: 1e9}}), []byte("/some/key")
	by.Connection = new(Connection)
	for b.Loop() {
		call(book, "user:alice", by)
		book.Heat.Note(key, false, "user:alice")
	}
}

func BenchmarkStatementsOfAMillionClients(b *testing.B) {
	book := new(Book)
	for i := range 1_000_000 {
		book.hold(NameOf(User, fmt.Sprint(i)))
	}
	for b.Loop() {
		var calls int64
		for s := range book.Statements() {
			calls += s.Calls
		}
	}
}
